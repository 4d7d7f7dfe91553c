// Keeps #live current, and says so when it cannot. The address bar holds all of a page's state.
(() => {
  const byId = (id) => document.getElementById(id);
  const live = byId("live");
  const freshness = byId("freshness");
  const isPoll = (event) => event.detail.ctx?.sourceElement === live;
  const here = () => location.pathname + location.search;
  const refresh = () => document.body.dispatchEvent(new Event("changed"));
  let readAt = null;

  function showTrouble(id) {
    for (const banner of ["offline", "signed-out"]) byId(banner).hidden = banner !== id;
  }

  // It stays until the next click goes through: the connection coming back does not send the last one.
  function showFailure(hasFailed) {
    byId("failed").hidden = !hasFailed;
  }

  function noteAge(seconds) {
    readAt = seconds ? Date.now() - seconds * 1000 : null;
    showAge();
  }

  function showAge() {
    if (!freshness) return;
    const age = Math.max(0, Math.round((Date.now() - readAt) / 1000));
    const text = age < 90 ? `${age} s` : age < 5400 ? `${Math.round(age / 60)} min` : `${Math.round(age / 3600)} h`;
    freshness.textContent = readAt === null ? "" : age < 5 ? "Live" : `Read ${text} ago`;
    freshness.className = readAt === null ? "" : age > 30 ? "old" : "fresh";
  }

  document.addEventListener("htmx:config:request", (event) => {
    if (!isPoll(event)) return;
    if (document.hidden) return event.preventDefault();
    const request = event.detail.ctx.request;
    request.action = here();
    request.headers["X-Revision"] = live.dataset.revision;
  });

  document.addEventListener("htmx:after:request", (event) => {
    const { request, response } = event.detail.ctx;
    if (response.status === 401) return showTrouble("signed-out");
    if (!isPoll(event)) return showFailure(response.status >= 400);
    if (response.status === 404) return location.reload();
    if (response.status >= 400) return showTrouble("offline");
    showTrouble(null);
    // The reader has moved on since this poll was sent.
    if (request.action !== here()) return event.preventDefault();
    live.dataset.revision = response.headers.get("X-Revision");
    noteAge(response.headers.get("X-Data-Age"));
  });

  document.addEventListener("htmx:error", (event) => (isPoll(event) ? showTrouble("offline") : showFailure(true)));

  if (!live) return;

  document.addEventListener("click", (event) => {
    const link = event.target.closest("a[data-in-place], .grid[data-in-place] a:not(.name)");
    if (!link || event.defaultPrevented || event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    const url = new URL(link.href);
    const pick = new URLSearchParams(location.search).get("pick");
    if (pick && link.matches(".cell, .finding a")) url.searchParams.set("pick", pick);
    history.pushState(null, "", url);
    if (link.id === "close-panel") (document.querySelector("#matrix .selected") ?? document.querySelector("#grid .selected") ?? byId("grid"))?.focus();
    refresh();
  });

  for (const form of document.querySelectorAll("form[data-in-place]")) {
    const apply = (event) => {
      event.preventDefault();
      const query = new URLSearchParams([...new FormData(form)].filter(([, value]) => value)).toString();
      history.replaceState(null, "", location.pathname + (query && `?${query}`));
      refresh();
    };
    form.addEventListener("input", apply);
    form.addEventListener("submit", apply);
  }

  // When an update takes the focused control away, the keyboard goes on from the nearest thing that is left.
  let aroundFocus = [];
  live.addEventListener("focusin", (event) => (aroundFocus = event.composedPath().filter((each) => live.contains(each instanceof Node ? each : null))));
  new MutationObserver(() => {
    if (document.activeElement !== document.body || !aroundFocus.length || aroundFocus[0].isConnected) return;
    const heir = aroundFocus.find((each) => each.isConnected && each.id);
    heir.tabIndex = Math.max(heir.tabIndex, -1);
    heir.focus({ preventScroll: true });
  }).observe(live, { childList: true, subtree: true });

  addEventListener("popstate", refresh);
  document.addEventListener("visibilitychange", refresh);
  noteAge(freshness.dataset.age);
  setInterval(showAge, 1000);
})();
