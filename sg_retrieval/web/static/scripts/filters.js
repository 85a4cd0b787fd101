// The form that filters and sorts the results.

import { createHtml, getElement } from "./dom.js";
import { FILTER_NAMES, readFilters } from "./url.js";

const form = getElement("filters");

/** `onChange` receives the non-empty filters by name. */
export function initializeFilters(subdirectories, onChange) {
  form.elements.subdirectory.append(
    ...subdirectories.map((path) => createHtml("option", { value: path }, path)),
  );
  form.addEventListener("submit", (event) => event.preventDefault());
  // A date input also fires this for each digit of the year, when its value is below `min`.
  form.addEventListener("change", () => form.checkValidity() && onChange(readFilters(new FormData(form))));
  getElement("clear-filters").addEventListener("click", () => onChange({}));
}

export function renderFilters(filters) {
  for (const name of FILTER_NAMES) {
    const control = form.elements[name];
    let value = filters[name] ?? "";
    // The server reads "2024" and "2024-06" as their first day, but a date input needs all three fields.
    if (control.type === "date" && value) value = `${value}-01-01`.slice(0, 10);
    // A link may contain a value that the menu does not offer.
    if (control.options && ![...control.options].some((option) => option.value === value)) {
      control.append(createHtml("option", { value }, value));
    }
    if (control.value !== value) control.value = value;
  }
  const activeCount = Object.keys(filters).length;
  getElement("filter-count").textContent = activeCount || "";
  getElement("clear-filters").hidden = !activeCount;
}
