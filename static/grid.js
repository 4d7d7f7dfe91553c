// The grid is one tab stop, and so is the matrix of tasks. Arrow keys move among its cells, Enter opens one and Escape closes the panel.
document.addEventListener("keydown", (event) => {
  if (event.key === "Escape") return document.getElementById("close-panel")?.click();
  const grid = event.target.closest(".grid");
  if (!grid || event.altKey || event.ctrlKey || event.metaKey) return;

  const cells = [...grid.querySelectorAll("a.cell")];
  const at = cells.indexOf(event.target);
  const perRow = cells.filter((cell) => cell.offsetTop === cells[0].offsetTop).length;
  const steps = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -perRow, ArrowDown: perRow, Home: -at, End: cells.length - 1 - at };
  if (!(event.key in steps)) return;
  event.preventDefault();
  (at < 0 ? (grid.querySelector(".selected") ?? cells[0]) : cells[at + steps[event.key]])?.focus();
});

// Shift-click, or Space, adds a failed or cancelled run to the selection, which lives in the address.
function togglePick(event) {
  const cell = event.target.closest("#grid a.cell:is(.failed, .marked_failed, .cancelled)");
  if (!cell || !(event.type === "click" ? event.shiftKey : event.key === " ")) return;
  event.preventDefault();
  const url = new URL(location.href);
  const picked = new Set(
    (url.searchParams.get("pick") ?? "").split(",").filter(Boolean).flatMap((part) => {
      const [first, last = first] = part.split("-").map(Number);
      return Array.from({ length: last - first + 1 }, (_, step) => first + step);
    }),
  );
  const ordinal = Number(cell.id.slice("run-".length));
  if (!picked.delete(ordinal)) picked.add(ordinal);
  url.searchParams.set("pick", [...picked].join(","));
  history.replaceState(null, "", url);
  document.body.dispatchEvent(new Event("changed"));
}
document.addEventListener("click", togglePick);
document.addEventListener("keydown", togglePick);
