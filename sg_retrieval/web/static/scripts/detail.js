// The dialog that shows one photo with its probabilities, its alternative groundings and its file.

import { fetchGroundings, getOriginalUrl } from "./api.js";
import { createBreakdownRows } from "./breakdown.js";
import { createHtml, getElement, hasModifier } from "./dom.js";
import { moveErrorBanner, showError } from "./errors.js";
import { describeProbability, formatDate, formatPercent, isMatch } from "./format.js";
import { getColorStyle } from "./palette.js";
import { createPhoto, drawBoxes, listBoxes } from "./photo.js";

const PHOTO_SIDE = 2048;
const dialog = getElement("detail");

/** Groundings that differ only in a counted object look the same, because all its instances are drawn. */
function deduplicateGroundings(response, groundings) {
  const getKey = (grounding) =>
    JSON.stringify(response.labels.map((_, index) => listBoxes(response, grounding, index)));
  return [...Map.groupBy(groundings, getKey).values()].map(([first]) => first);
}

export class DetailDialog {
  #response;
  #result;
  #photo;
  #groundingIndex;
  #onSelectGrounding;
  #onSearchLike;
  #abortController = new AbortController();

  /**
   * `onStep` receives -1 or 1, `onSelectGrounding` an index, and `onClose` the key of the last photo.
   * `onSearchLike` receives the photo's key, and a box if only that is the example.
   */
  constructor({ onStep, onSelectGrounding, onClose, onSearchLike }) {
    this.#onSearchLike = onSearchLike;
    getElement("like-photo").addEventListener("click", () => onSearchLike(this.#result.key));
    this.#onSelectGrounding = onSelectGrounding;
    getElement("previous").addEventListener("click", () => onStep(-1));
    getElement("next").addEventListener("click", () => onStep(1));
    getElement("copy-path").addEventListener("click", () => this.#copyPath());
    dialog.addEventListener("close", () => {
      // The event is asynchronous, so another photo may have been opened since.
      if (dialog.open) return;
      this.#abortController.abort();
      moveErrorBanner();
      onClose(this.#result.key);
    });
    document.addEventListener("keydown", (event) => {
      const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
      // In the radio group, arrow keys select a grounding.
      if (dialog.open && step && !hasModifier(event) && event.target.type !== "radio") onStep(step);
    });
  }

  /** Show the photo and grounding of `view`, or close the dialog if `response` does not contain that photo. */
  renderView(response, view) {
    const results = response?.results ?? [];
    const index = results.findIndex((result) => result.key === view.photo);
    if (index < 0) return dialog.close();
    const result = results[index];
    [this.#response, this.#result, this.#groundingIndex] = [response, result, view.grounding];
    getElement("detail-rank").textContent =
      `${index + 1} of ${results.length}${response.canLoadMore ? "+" : ""}`;
    getElement("previous").ariaDisabled = index === 0;
    getElement("next").ariaDisabled = index === results.length - 1 && !response.canLoadMore;
    getElement("verdict").className = isMatch(result) ? "match" : "";
    getElement("verdict-percent").textContent = formatPercent(result.probability);
    getElement("verdict-term").textContent = describeProbability(result.probability);
    this.#renderFile(result);
    this.#photo = createPhoto(result, PHOTO_SIDE);
    getElement("detail-photo").replaceChildren(this.#photo);
    if (!dialog.open) dialog.showModal();
    moveErrorBanner();
    this.#renderGrounding(result);
    this.#loadGroundings();
  }

  #renderFile({ id, key, photo, width, height, taken, copies = [] }) {
    getElement("detail-name").textContent = id;
    getElement("detail-path").textContent = photo;
    getElement("detail-size").textContent =
      `${width} × ${height} pixels${taken ? `, taken ${formatDate(taken)}` : ""}`;
    getElement("download").href = getOriginalUrl(key);
    getElement("copy-status").textContent = "";
    getElement("copies-section").hidden = !copies.length;
    getElement("copies").replaceChildren(...copies.map((copyId) => createHtml("li", {}, copyId)));
  }

  async #copyPath() {
    try {
      await navigator.clipboard.writeText(this.#result.photo);
      getElement("copy-status").textContent = "Copied";
    } catch {
      // Browsers provide the clipboard only on HTTPS and on loopback addresses.
      getSelection().selectAllChildren(getElement("detail-path"));
      getElement("copy-status").textContent = "Selected: copy it now";
    }
  }

  #renderGrounding(grounding) {
    const highlightObjects = (objectIndices) => {
      for (const box of this.#photo.querySelectorAll(".box")) {
        const isHighlighted = objectIndices.includes(Number(box.dataset.object));
        box.classList.toggle("highlighted", isHighlighted);
        box.classList.toggle("suppressed", objectIndices.length > 0 && !isHighlighted);
      }
    };
    drawBoxes(this.#photo, this.#response, this.#result, grounding, { showProbabilities: true });
    const rows = createBreakdownRows(this.#response, grounding, highlightObjects);
    getElement("breakdown").replaceChildren(...rows);
    getElement("breakdown-section").hidden = !rows.length;
    const createButton = (box, index) => {
      const clearHighlight = () => highlightObjects([]);
      const setHighlight = () => highlightObjects([index]);
      const click = () => this.#onSearchLike(this.#result.key, box);
      const on = {
        click,
        pointerenter: setHighlight,
        focus: setHighlight,
        pointerleave: clearHighlight,
        blur: clearHighlight,
      };
      const label = `This ${this.#response.labels[index]}`;
      return createHtml("button", { type: "button", style: getColorStyle(index), on }, label);
    };
    getElement("like-boxes").replaceChildren(
      ...grounding.boxes.flatMap((box, index) => (box ? [createButton(box, index)] : [])),
    );
  }

  async #loadGroundings() {
    this.#abortController.abort();
    const { signal } = (this.#abortController = new AbortController());
    getElement("groundings").replaceChildren();
    if (!this.#response.query.objects.length) return;
    try {
      const groundings = await fetchGroundings(this.#result.key, this.#response.query, signal);
      if (!signal.aborted) this.#renderGroundingOptions(deduplicateGroundings(this.#response, groundings));
    } catch (error) {
      if (!signal.aborted) showError(error, () => dialog.open && this.#loadGroundings());
    }
  }

  #renderGroundingOptions(groundings) {
    const selectedIndex = groundings[this.#groundingIndex] ? this.#groundingIndex : 0;
    if (selectedIndex) this.#renderGrounding(groundings[selectedIndex]);
    const createOption = (grounding, index) => {
      const selectGrounding = () => {
        this.#renderGrounding(grounding);
        this.#onSelectGrounding(index);
      };
      const checked = index === selectedIndex;
      return createHtml(
        "label",
        {},
        createHtml("input", { type: "radio", name: "grounding", checked, on: { change: selectGrounding } }),
        index === 0 ? "Best" : `No. ${index + 1}`,
      );
    };
    getElement("groundings").replaceChildren(
      groundings.length < 2
        ? createHtml("p", {}, "No other boxes fit the search.")
        : createHtml("div", {}, groundings.map(createOption)),
    );
  }
}
