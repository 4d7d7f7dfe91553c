// The grid is one tab stop. Arrow keys move among its cells, Enter opens one and Escape closes the panel.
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
