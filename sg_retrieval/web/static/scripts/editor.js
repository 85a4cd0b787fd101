// The form that edits the query graph. Each edit leaves a complete graph, which is searched immediately.
// Only adding or removing a row rebuilds the rows, so that no control is replaced during a click on it.

import { createHtml, getElement, selectInput } from "./dom.js";
import { listAttributes } from "./format.js";
import { getColorStyle } from "./palette.js";

const DEFAULT_PREDICATE = "next to";
const POSITIONS = [
  ...["left", "right", "top", "bottom", "center", "top left", "top right", "bottom left", "bottom right"],
  ...["foreground", "background"],
];
const COUNT_MODES = {
  any: "one or more",
  absent: "none",
  exact: "exactly",
  minimum: "at least",
  maximum: "at most",
  range: "between",
};

const editor = getElement("editor");

const splitList = (text) =>
  text
    .split(",")
    .map((entry) => entry.trim())
    .filter(Boolean);

const createOptions = (entries) => entries.map(([value, text]) => createHtml("option", { value }, text));

const createField = (title, ...controls) =>
  createHtml("div", { class: "field" }, createHtml("span", {}, title), controls);

const createIconButton = (icon, label, onClick) =>
  createHtml("button", {
    type: "button",
    class: `icon ${icon}`,
    "aria-label": label,
    title: label,
    on: { click: onClick },
  });

function getCountMode({ absent, min_count = 1, max_count }) {
  if (absent) return "absent";
  if (max_count === undefined) return min_count === 1 ? "any" : "minimum";
  return min_count === max_count ? "exact" : min_count === 0 ? "maximum" : "range";
}

/** Return the count fields of an object for `mode`. Undefined fields are omitted from the JSON. */
const getCountFields = (mode, first, second) => ({
  absent: mode === "absent" || undefined,
  min_count: { exact: first, minimum: first, maximum: 0, range: Math.min(first, second) }[mode],
  max_count: { exact: first, maximum: first, range: Math.max(first, second) }[mode],
});

export class GraphEditor {
  #graph;
  #onEdit;
  // False for a caption that describes the objects, and so becomes stale when they are edited.
  #isCaptionIndependent = false;
  #haveRowsMoved = false;

  /** `onEdit` receives the graph after each edit. */
  constructor(predicates, onEdit) {
    this.#onEdit = onEdit;
    getElement("predicates").append(...predicates.map((value) => createHtml("option", { value })));
    getElement("add-relationship").addEventListener("click", () => this.#addRelationship());
    getElement("add-object").addEventListener("submit", (event) => {
      event.preventDefault();
      this.#addObject(event.target.elements[0].value.trim());
      event.target.reset();
    });
    this.#bindInput(getElement("caption"), (text) => {
      [this.#graph.caption, this.#isCaptionIndependent] = [text, true];
      this.#emitGraph();
    });
    this.#bindInput(getElement("negated-captions"), (text) => {
      this.#graph.negated_captions = splitList(text);
      this.#emitGraph();
    });
    // After rows have moved, the second click of a double click would land on a different control.
    const ignoreRepeatedClick = (event) => {
      if (event.detail < 2) this.#haveRowsMoved = false;
      if (!this.#haveRowsMoved) return;
      event.preventDefault();
      event.stopPropagation();
    };
    for (const type of ["mousedown", "click"]) editor.addEventListener(type, ignoreRepeatedClick, true);
  }

  loadGraph(graph) {
    this.discardUncommittedText();
    this.#graph = structuredClone(graph);
    this.#isCaptionIndependent = graph.objects.every(({ absent }) => absent);
    this.#setInputValue(getElement("caption"), graph.caption ?? "");
    this.#setInputValue(getElement("negated-captions"), graph.negated_captions?.join(", ") ?? "");
    this.#renderRows();
  }

  /** Restore each input's last committed text, so that losing the focus does not cause an edit. */
  discardUncommittedText() {
    for (const input of editor.querySelectorAll("input")) input.value = input.defaultValue;
  }

  /** `kind` is "object" or "relationship". */
  focusRow(kind, index) {
    const input = getElement(`${kind}s`).children[index]?.querySelector("input");
    if (input) selectInput(input);
  }

  #setInputValue(input, value) {
    input.value = input.defaultValue = value;
  }

  /** Call `onCommit` with the changed text of `input` when the user presses Enter or leaves it. */
  #bindInput(input, onCommit) {
    const commitText = () => {
      // A click on the browser's own Back button also blurs the input, and must not add a history entry.
      if (!document.hasFocus()) return;
      const [previousText, text] = [input.defaultValue, input.value.trim()];
      const isValid = input.checkValidity() && (text || !input.required);
      this.#setInputValue(input, isValid ? text : previousText);
      if (input.value !== previousText) onCommit(text);
    };
    for (const type of ["change", "blur"]) input.addEventListener(type, commitText);
    input.addEventListener("keydown", (event) => event.key === "Enter" && !event.isComposing && commitText());
    return input;
  }

  #createInput(label, value, attributes, onCommit) {
    const input = createHtml("input", { value, "aria-label": label, autocapitalize: "none", ...attributes });
    return this.#bindInput(input, (text) => {
      onCommit(text);
      this.#commitEdit();
    });
  }

  #createSelect(label, attributes, entries, value, onChange) {
    const select = createHtml("select", { "aria-label": label, ...attributes }, createOptions(entries));
    select.value = value;
    select.addEventListener("change", () => {
      onChange(select.value);
      this.#commitEdit();
    });
    return select;
  }

  #emitGraph() {
    this.#updateControls();
    this.#onEdit(JSON.parse(JSON.stringify(this.#graph)));
  }

  /** Emit the graph after a change to its objects or relationships. */
  #commitEdit() {
    if (!this.#isCaptionIndependent) {
      delete this.#graph.caption;
      this.#setInputValue(getElement("caption"), "");
    }
    this.#emitGraph();
  }

  #commitRowChange() {
    this.#haveRowsMoved = true;
    this.#renderRows();
    this.#commitEdit();
  }

  #renderRows() {
    const { objects, relationships } = this.#graph;
    getElement("objects").replaceChildren(
      ...objects.map((entry, index) => this.#createObjectRow(entry, index)),
    );
    getElement("relationships").replaceChildren(
      ...relationships.map((entry, index) => this.#createRelationshipRow(entry, index)),
    );
    this.#updateControls();
  }

  /** Update, in place, the controls that depend on other rows. */
  #updateControls() {
    const { objects, relationships, caption, negated_captions } = this.#graph;
    const labels = objects.map((sceneObject) => {
      const sameName = objects.filter(({ name }) => name.toLowerCase() === sceneObject.name.toLowerCase());
      return sameName.length > 1
        ? `${sceneObject.name} ${sameName.indexOf(sceneObject) + 1}`
        : sceneObject.name;
    });
    for (const option of editor.querySelectorAll(".object-select option:not([value=''])")) {
      option.text = labels[option.value];
    }
    relationships.forEach(({ subject, object }, index) => {
      const selects = getElement("relationships").children[index].querySelectorAll("select");
      [subject, object].forEach((objectIndex, selectIndex) => {
        selects[selectIndex].value = objectIndex;
        selects[selectIndex].style.setProperty("--fill", getColorStyle(objectIndex)["--fill"]);
      });
    });
    const hasOtherContent =
      objects.length > 1 || (caption && this.#isCaptionIndependent) || negated_captions?.length;
    objects.forEach((_, index) => {
      const row = getElement("objects").children[index];
      row.querySelector(".remove").disabled = !hasOtherContent;
      // Groups of alternatives cannot be nested.
      const select = row.querySelector(".object-select");
      select.disabled = index === 0 || objects.some(({ alternative_to }) => alternative_to === index);
      for (const option of select.options)
        option.disabled = objects[option.value]?.alternative_to !== undefined;
    });
    getElement("add-relationship").disabled = objects.length < 2;
  }

  #createObjectRow(sceneObject, index) {
    const title = `Object ${index + 1}`;
    const options = this.#createObjectOptions(sceneObject, index, title);
    const setExpanded = (isExpanded) => {
      [options.hidden, toggle.ariaExpanded] = [!isExpanded, isExpanded];
    };
    const toggle = createIconButton("expand", `Count, position and "or" for object ${index + 1}`, () =>
      setExpanded(options.hidden),
    );
    setExpanded(
      getCountMode(sceneObject) !== "any" ||
        Boolean(sceneObject.position?.length) ||
        sceneObject.alternative_to !== undefined,
    );
    return createHtml(
      "li",
      { style: getColorStyle(index) },
      this.#createInput(`${title} name`, sceneObject.name, { class: "colored", required: true }, (name) => {
        sceneObject.name = name;
      }),
      this.#createInput(
        `${title} attributes, separated by commas`,
        listAttributes(sceneObject).join(", "),
        { class: "attributes", placeholder: "attributes", title: "For example: small, not red" },
        // The server reads "not red" as a negated attribute.
        (text) => Object.assign(sceneObject, { attributes: splitList(text), negated_attributes: undefined }),
      ),
      toggle,
      createIconButton("remove", `Remove object ${index + 1}`, () => this.#removeObject(index)),
      options,
    );
  }

  #createObjectOptions(sceneObject, index, title) {
    const position = sceneObject.position?.join(" ") ?? "";
    const positionEntries = [...new Set(["", ...POSITIONS, position])].map((text) => [
      text,
      text || "anywhere",
    ]);
    const alternativeEntries = [
      ["", "no other object"],
      ...Array.from({ length: index }, (_, value) => [value, ""]),
    ];
    return createHtml(
      "div",
      { class: "options" },
      createField("How many", ...this.#createCountControls(sceneObject, title)),
      createField(
        "Where",
        this.#createSelect(`${title} position`, {}, positionEntries, position, (text) => {
          sceneObject.position = text ? text.split(" ") : undefined;
        }),
      ),
      createField(
        "Or else",
        this.#createSelect(
          `${title} alternative`,
          { class: "object-select" },
          alternativeEntries,
          sceneObject.alternative_to ?? "",
          (value) => (sceneObject.alternative_to = value ? Number(value) : undefined),
        ),
      ),
    );
  }

  #createCountControls(sceneObject, title) {
    const initialMode = getCountMode(sceneObject);
    const { min_count = 1, max_count } = sceneObject;
    const firstCount = { any: 2, absent: 2, maximum: max_count }[initialMode] ?? min_count;
    const updateVisibility = () => {
      firstInput.hidden = ["any", "absent"].includes(modeSelect.value);
      secondInput.hidden = modeSelect.value !== "range";
    };
    const updateCount = () => {
      Object.assign(
        sceneObject,
        getCountFields(modeSelect.value, firstInput.valueAsNumber, secondInput.valueAsNumber),
      );
      updateVisibility();
    };
    const attributes = { type: "number", min: 0, required: true };
    const modeSelect = this.#createSelect(
      `${title} quantity`,
      {},
      Object.entries(COUNT_MODES),
      initialMode,
      updateCount,
    );
    const firstInput = this.#createInput(`${title} count`, firstCount, attributes, updateCount);
    const secondCount = initialMode === "range" ? max_count : firstCount + 1;
    const secondInput = this.#createInput(`${title} maximum count`, secondCount, attributes, updateCount);
    updateVisibility();
    return [modeSelect, firstInput, secondInput];
  }

  #createRelationshipRow(relationship, index) {
    const title = `Relationship ${index + 1}`;
    const swapEndpoints = () => {
      [relationship.subject, relationship.object] = [relationship.object, relationship.subject];
    };
    const createEndpointSelect = (endpoint) =>
      this.#createSelect(
        `${title} ${endpoint}`,
        { class: `colored object-select ${endpoint}` },
        this.#graph.objects.map((_, value) => [value, ""]),
        relationship[endpoint],
        (value) => {
          // An object cannot be related to itself, so selecting the other endpoint reverses the relationship.
          if ([relationship.subject, relationship.object].includes(Number(value))) swapEndpoints();
          else relationship[endpoint] = Number(value);
        },
      );
    return createHtml(
      "li",
      {},
      createEndpointSelect("subject"),
      this.#createInput(
        `${title} predicate`,
        relationship.predicate,
        { list: "predicates", required: true },
        (text) => {
          relationship.predicate = text;
        },
      ),
      createEndpointSelect("object"),
      createIconButton("reverse", `Reverse relationship ${index + 1}`, () => {
        swapEndpoints();
        this.#commitEdit();
      }),
      createIconButton("remove", `Remove relationship ${index + 1}`, () => this.#removeRelationship(index)),
    );
  }

  #addObject(name) {
    if (!name) return;
    this.#graph.objects.push({ name, attributes: [] });
    this.#commitRowChange();
  }

  #removeObject(removedIndex) {
    const { objects, relationships } = this.#graph;
    // The first remaining member of the removed object's group becomes the target of the others.
    const [successor, ...otherMembers] = objects.filter(
      ({ alternative_to }) => alternative_to === removedIndex,
    );
    if (successor) successor.alternative_to = undefined;
    for (const member of otherMembers) member.alternative_to = objects.indexOf(successor);

    const shiftIndex = (index) => (index > removedIndex ? index - 1 : index);
    objects.splice(removedIndex, 1);
    for (const sceneObject of objects) sceneObject.alternative_to = shiftIndex(sceneObject.alternative_to);
    this.#graph.relationships = relationships
      .filter(({ subject, object }) => subject !== removedIndex && object !== removedIndex)
      .map((entry) => ({ ...entry, subject: shiftIndex(entry.subject), object: shiftIndex(entry.object) }));
    this.#commitRowChange();
    getElement("add-object").elements[1].focus({ preventScroll: true });
  }

  #addRelationship() {
    const { objects, relationships } = this.#graph;
    relationships.push({ subject: 0, predicate: DEFAULT_PREDICATE, object: objects.length - 1 });
    this.#commitRowChange();
    this.focusRow("relationship", relationships.length - 1);
  }

  #removeRelationship(index) {
    this.#graph.relationships.splice(index, 1);
    this.#commitRowChange();
    getElement("add-relationship").focus({ preventScroll: true });
  }
}
