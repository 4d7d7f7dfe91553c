// Keeps what is picked in a DAG's calendar while other years and days are shown. It can be too much for an address.
(() => {
  const calendar = () => document.getElementById("coverage");
  if (!calendar()) return;
  const isBack = performance.getEntriesByType("navigation")[0]?.type !== "navigate";
  const picked = new Set(isBack ? JSON.parse(sessionStorage.getItem(location.pathname)) : []);
  // The server takes an address of about 4,000 bytes.
  const LONGEST_QUERY = 3700;
  const isDay = (value) => !value.includes("T");
  const dayOf = (value) => value.split("T")[0];
  const hoursOf = (day) => [...picked].filter((each) => !isDay(each) && dayOf(each) === day);
  const count = (number, noun) => number && `${number} ${noun}${number === 1 ? "" : "s"}`;
  // Hours that are picked stand in for their day.
  const dates = () => [...picked].filter((each) => !(isDay(each) && hoursOf(each).length)).sort();

  function show() {
    for (const box of calendar().querySelectorAll("[name=day]")) box.checked = picked.has(box.value);
    const days = dates().filter(isDay).length;
    const isTooMuch = String(new URLSearchParams(dates().map((each) => ["day", each]))).length > LONGEST_QUERY;
    const counts = [count(days, "day"), count(dates().length - days, "time")].filter(Boolean).join(" and ");
    const text = isTooMuch ? `${counts}: too many. Choose fewer, or give a range in New backfill.` : counts;
    for (const button of calendar().querySelectorAll("button.primary")) button.disabled = isTooMuch;
    sessionStorage.setItem(location.pathname, JSON.stringify([...picked]));
    const status = document.getElementById("picked");
    if (status && status.textContent !== text) status.textContent = text;
  }

  function open(day) {
    const url = new URL(location.href);
    url.searchParams.set("open", day);
    history.replaceState(null, "", url);
    document.body.dispatchEvent(new Event("changed"));
  }

  document.addEventListener("change", ({ target: box }) => {
    if (!box.matches("#coverage [name=day]")) return;
    const day = dayOf(box.value);
    const isReview = hoursOf(day).length && new URLSearchParams(location.search).get("open") !== day;
    if ("opens" in box.dataset && (box.checked || isReview)) open(day);
    if (box.checked && !("onlyOpens" in box.dataset)) picked.add(box.value).add(day);
    if (!box.checked && !isReview) {
      for (const each of [box.value, ...hoursOf(box.value)]) picked.delete(each);
      if (!hoursOf(day).length) picked.delete(day);
    }
    show();
  });

  document.addEventListener("reset", (event) => {
    if (event.target !== calendar()) return;
    picked.clear();
    show();
  });

  document.addEventListener("formdata", ({ target, formData }) => {
    if (target !== calendar()) return;
    formData.delete("day");
    for (const each of dates()) formData.append("day", each);
  });

  document.addEventListener("htmx:after:swap", show);
  addEventListener("pageshow", show);
})();
