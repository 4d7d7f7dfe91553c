// Shows the fields of the chosen mode, fills conf and the zone in from the chosen DAG, and goes to the first blocker.
(() => {
  const form = document.getElementById("request");
  const details = () => document.querySelector("#dag-details > div").dataset;
  let offeredConf = details().conf;
  const { zone, is_zone_typed: isZoneTyped } = form.elements;
  // A zone that came with a link or a plan, and is not the DAG's, was chosen as much as a typed one.
  if (zone.value !== details().zone) isZoneTyped.value = "yes";
  zone.addEventListener("input", () => (isZoneTyped.value = zone.value.trim() && "yes"));

  function update() {
    for (const part of form.querySelectorAll("[data-modes]")) {
      const isUnsupported = part.id === "version-choice" && details().release === "3.0";
      // A field that holds something stays in sight, so that its blocker can be seen too.
      const holdsText = [...part.querySelectorAll("textarea, #id_stop_after_failures, .error")].some((each) => each.value || each.children.length);
      part.hidden = (isUnsupported || !part.dataset.modes.includes(form.elements.mode.value)) && !holdsText;
    }
    const conf = form.elements.conf;
    if (details().conf !== offeredConf) {
      if (conf.value.trim() === "" || conf.value === offeredConf) conf.value = details().conf;
      offeredConf = details().conf;
    }
  }

  function followDag() {
    if (!isZoneTyped.value && zone.value !== details().zone) {
      zone.value = details().zone;
      // Someone who has just tabbed here is about to type over it.
      if (document.activeElement === zone) zone.select();
    }
    update();
  }

  function goToBlocker() {
    const place = form.querySelector(".error p")?.closest(".field, fieldset");
    const target = place?.querySelector(":is(input:not([type=radio]), :checked:not(option), select, textarea)");
    (target ?? document.getElementById("blocked"))?.focus({ preventScroll: true });
    place?.scrollIntoView({ block: place.offsetHeight < innerHeight ? "center" : "start" });
  }

  form.addEventListener("change", update);
  new MutationObserver(followDag).observe(document.getElementById("dag-details"), { childList: true });
  update();
  goToBlocker();
})();
