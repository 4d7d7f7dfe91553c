// A button with data-copies puts that element's text on the clipboard. Over plain HTTP it can only select it.
document.addEventListener("click", async (event) => {
  const source = document.getElementById(event.target.closest("[data-copies]")?.dataset.copies);
  if (!source) return;
  const note = document.getElementById("copied");
  try {
    await navigator.clipboard.writeText(source.textContent);
    note.textContent = "Copied.";
  } catch {
    source.closest("details").open = true;
    source.scrollIntoView();
    getSelection().selectAllChildren(source);
    note.textContent = document.execCommand("copy") ? "Copied." : "The text is selected. Copy it with the keyboard.";
  }
  note.hidden = false;
});
