// Keeps what is picked in a DAG's calendar while other years and days are shown. It can be too much for an address.
(() => {
  const calendar = () => document.getElementById("coverage");
  if (!calendar()) return;
  const picked = new Set();
  const isDay = (value) => !value.includes("T");
  const dayOf = (value) => value.split("T")[0];
  const hoursOf = (day) => [...picked].filter((each) => !isDay(each) && dayOf(each) === day);
  const count = (number, noun) => number && `${number} ${noun}${number === 1 ? "" : "s"}`;
  // Hours that are picked stand in for their day.
  const dates = () => [...picked].filter((each) => !(isDay(each) && hoursOf(each).length)).sort();

  function show() {
    for (const box of calendar().querySelectorAll("[name=day]")) box.checked = picked.has(box.value);
    const days = dates().filter(isDay).length;
    const text = [count(days, "day"), count(dates().length - days, "time")].filter(Boolean).join(" and ");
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
    if (box.checked && "opens" in box.dataset) open(box.value);
    if (!box.checked) for (const each of [box.value, ...hoursOf(box.value)]) picked.delete(each);
    else if (!("onlyOpens" in box.dataset)) picked.add(box.value).add(dayOf(box.value));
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
  // The browser ticks boxes again when the reader comes back to the page.
  addEventListener("pageshow", () => {
    for (const box of calendar().querySelectorAll("[name=day]:checked")) picked.add(box.value);
    show();
  });
})();
