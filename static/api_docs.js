// Starts Swagger UI, in the dashboard's theme.
(() => {
  const root = document.documentElement;
  const system = matchMedia("(prefers-color-scheme: dark)");
  const paint = () => root.classList.toggle("dark-mode", root.dataset.theme ? root.dataset.theme === "dark" : system.matches);
  system.addEventListener("change", paint);
  paint();

  // Swagger UI gives these controls no name.
  const names = {
    ".copy-to-clipboard > button": () => "Copy",
    ".close-modal": () => "Close",
    "[data-param-name] select": (select) => select.closest("[data-param-name]").dataset.paramName,
  };
  new MutationObserver(() => {
    for (const [selector, nameOf] of Object.entries(names)) {
      for (const control of document.querySelectorAll(selector)) control.setAttribute("aria-label", nameOf(control));
    }
  }).observe(document.body, { childList: true, subtree: true });

  SwaggerUIBundle({
    ...JSON.parse(document.getElementById("swagger-settings").textContent),
    dom_id: "#swagger-ui",
    // A deep link is drawn inside each operation's button, where a screen reader cannot reach it.
    deepLinking: false,
    // Each operation shows its own schemas.
    defaultModelsExpandDepth: -1,
    syntaxHighlight: false,
  });
})();
