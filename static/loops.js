// Keeps the "loops have stopped" banner current on every page, live or not.
(() => {
  const banner = document.getElementById("loops");
  if (!banner) return;
  let shown = banner.innerHTML.trim();

  async function refresh() {
    if (document.hidden) return;
    // A lost connection or login is another banner's news.
    const response = await fetch(banner.dataset.url, { redirect: "manual" }).catch(() => null);
    if (!response?.ok) return;
    const html = (await response.text()).trim();
    if (html !== shown) banner.innerHTML = shown = html;
  }

  setInterval(refresh, 10000);
  document.addEventListener("visibilitychange", refresh);
})();
