// Keeps the form in step with its answers and with the chosen DAG, and goes to the first blocker.
(() => {
  const form = document.getElementById("request");
  const byId = (id) => document.getElementById(id);
  const details = () => document.querySelector("#dag-details > div").dataset;
  const tell = (name) => document.body.dispatchEvent(new Event(name));
  const { zone, is_zone_typed: isZoneTyped, dag, deployment, run_on_latest: version } = form.elements;
  const chosen = () => `${deployment.value}/${dag.value.trim()}`;
  let shown = chosen();
  // A zone that came with a link or a plan, and is not the DAG's, was chosen as much as a typed one.
  if (zone.value !== details().zone) isZoneTyped.value = "yes";
  zone.addEventListener("input", () => (isZoneTyped.value = zone.value.trim() && "yes"));

  function update() {
    const isMarking = form.elements.mode.value === "mark_success";
    for (const part of form.querySelectorAll("[data-when-running]")) {
      // A part with a blocker, or with answers that would be one, stays in sight.
      const matters = part.querySelector(".error p, [type=checkbox]:checked") || part.querySelector("#id_stop_after_failures")?.value;
      part.hidden = isMarking && !matters;
    }
    form.elements.max_active_runs.placeholder = details().cap;
    // A disabled field is not sent.
    version.disabled = !details().hasVersions;
    byId("version-choice").hidden ||= version.disabled;
    byId("marking").hidden = !details().catchesUp && !isMarking;
    const labels = JSON.parse(form.querySelector("[data-labels]").dataset.labels);
    for (const row of form.querySelectorAll("[data-task]")) {
      const [runs, label] = Object.hasOwn(labels, row.dataset.task) ? labels[row.dataset.task] : [false, ""];
      row.lastElementChild.textContent = label;
      row.classList.toggle("runs", runs);
    }
  }

  function followDag() {
    if (!isZoneTyped.value && zone.value !== details().zone) {
      zone.value = details().zone;
      // Someone who has just tabbed here is about to type over it.
      if (document.activeElement === zone) zone.select();
    }
    tell("answered");
  }

  function goToBlocker() {
    const place = form.querySelector(".error p")?.closest(".field, fieldset");
    const target = place?.querySelector(":is(input:not([type=radio]), :checked:not(option), select, textarea)");
    (target ?? byId("blocked"))?.focus({ preventScroll: true });
    place?.scrollIntoView({ block: place.offsetHeight < innerHeight ? "center" : "start" });
  }

  form.addEventListener("change", () => {
    update();
    if (chosen() === shown) return;
    shown = chosen();
    tell("dag-chosen");
  });
  form.addEventListener("input", ({ target }) => target !== dag && tell("answered"));
  document.addEventListener("htmx:after:swap", update);
  new MutationObserver(followDag).observe(byId("dag-details"), { childList: true });
  update();
  goToBlocker();
})();
