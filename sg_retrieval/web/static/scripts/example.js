// The controls of search by example: the file chooser, the drop target and the example's thumbnail.

import { getExampleUrl } from "./api.js";
import { getElement } from "./dom.js";

/** `onFile` receives a chosen or dropped File. `onRemove` is called to search by the graph alone. */
export function initializeExample({ onFile, onRemove }) {
  const input = getElement("example-file");
  getElement("choose-example").addEventListener("click", () => input.click());
  input.addEventListener("change", () => {
    if (input.files.length) onFile(input.files[0]);
    // Otherwise choosing the same file again fires no event.
    input.value = "";
  });
  getElement("remove-example").addEventListener("click", onRemove);
  const image = getElement("example-photo");
  for (const type of ["load", "error"]) image.addEventListener(type, () => (image.hidden = type === "error"));

  const setDragging = (isDragging) => document.body.classList.toggle("dragging", isDragging);
  const hasFiles = (event) => event.dataTransfer.types.includes("Files");
  addEventListener("dragover", (event) => {
    if (!hasFiles(event)) return;
    event.preventDefault();
    setDragging(true);
  });
  addEventListener("dragleave", (event) => event.relatedTarget || setDragging(false));
  addEventListener("drop", (event) => {
    setDragging(false);
    if (!hasFiles(event)) return;
    event.preventDefault();
    if (event.dataTransfer.files.length) onFile(event.dataTransfer.files[0]);
  });
}

export function renderExample(like) {
  getElement("example").hidden = !like;
  if (like) getElement("example-photo").src = getExampleUrl(like);
}
