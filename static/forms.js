// For every form: a double click counts once, a click made offline says so, and what was typed outlives a sign-in.
(() => {
  const DOUBLE_CLICK_MS = 800;
  const DRAFT = "backfillwatch-draft";
  let lastClick = null;

  // By the second click the page may have changed, and another button be under the pointer.
  document.addEventListener(
    "click",
    (event) => {
      if (!event.detail || !event.target.closest("button, a.button")) return;
      const { clientX: x, clientY: y, timeStamp: at } = event;
      const isRepeat = lastClick && at - lastClick.at < DOUBLE_CLICK_MS && Math.hypot(x - lastClick.x, y - lastClick.y) < 4;
      const sends = event.target.closest("button")?.form?.method === "post";
      if (isRepeat || (sends && event.detail > 1)) {
        event.preventDefault();
        event.stopImmediatePropagation();
      } else {
        lastClick = sends ? { x, y, at } : null;
      }
    },
    true,
  );

  const typedFields = (form) => [...form.elements].filter((field) => field.name && !["hidden", "password", "submit"].includes(field.type));
  const isTicked = (field) => ["checkbox", "radio"].includes(field.type);
  const keyOf = (field) => (isTicked(field) ? `${field.name}=${field.value}` : field.name);
  const targetOf = (form) => form.getAttribute("action") ?? location.pathname;
  const signInPage = document.querySelector("[data-keeps-draft]");

  document.addEventListener(
    "submit",
    (event) => {
      const form = event.target;
      if (form.method !== "post" || signInPage) return;
      // A form that came with a poll may have been drawn for many readers, and so without this one's token.
      const token = form.elements.csrfmiddlewaretoken;
      if (token?.value === "from-the-cookie") token.value = document.cookie.match(/(?:^|; )backfillwatch_csrf=(\w+)/)?.[1] ?? "";
      const isOffline = !navigator.onLine;
      document.getElementById("failed").hidden = !isOffline;
      if (isOffline) {
        event.preventDefault();
        return event.stopImmediatePropagation();
      }
      const values = Object.fromEntries(typedFields(form).map((field) => [keyOf(field), isTicked(field) ? field.checked : field.value]));
      try {
        sessionStorage.setItem(DRAFT, JSON.stringify({ page: location.href, target: targetOf(form), values }));
      } catch {
        // The browser has no room for it, or allows no storage. The form is sent all the same.
      }
    },
    true,
  );

  document.addEventListener("htmx:after:request", (event) => {
    const { sourceElement, response } = event.detail.ctx;
    if (sourceElement instanceof HTMLFormElement && response.status !== 401) sessionStorage.removeItem(DRAFT);
  });

  // A form that went through leads to some other page. One that leads to the sign-in page was turned away.
  const draft = JSON.parse(sessionStorage.getItem(DRAFT));
  if (!draft) return;
  if (signInPage) {
    if (draft.target.endsWith("/logout/")) return sessionStorage.removeItem(DRAFT);
    document.getElementById("form-again")?.setAttribute("href", draft.page);
    return sessionStorage.setItem(DRAFT, JSON.stringify({ ...draft, wasTurnedAway: true }));
  }
  sessionStorage.removeItem(DRAFT);
  if (!draft.wasTurnedAway || new URL(draft.page).pathname !== location.pathname) return;
  document.getElementById("not-sent").hidden = false;
  const form = [...document.forms].find((each) => targetOf(each) === draft.target);
  const fields = form ? typedFields(form).filter((field) => keyOf(field) in draft.values) : [];
  for (const field of fields) {
    const property = isTicked(field) ? "checked" : "value";
    if (field[property] !== draft.values[keyOf(field)]) field.closest("details")?.setAttribute("open", "");
    field[property] = draft.values[keyOf(field)];
  }
  // The page's own scripts then react as they would to typing.
  addEventListener("load", () => {
    for (const type of ["input", "change"]) for (const field of fields) field.dispatchEvent(new Event(type, { bubbles: true }));
  });
})();
