// Shows the fields of the chosen mode, and fills conf in from the chosen DAG's params.
(() => {
  const form = document.getElementById("request");
  const details = () => document.querySelector("#dag-details > div").dataset;
  let offeredConf = details().conf;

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

  form.addEventListener("change", update);
  new MutationObserver(update).observe(document.getElementById("dag-details"), { childList: true });
  update();
})();
