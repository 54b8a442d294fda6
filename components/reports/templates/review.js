// The review page's rules. decision_view.js says what each one is for.
// An item's `label` is the dataset's, after corrections. Its `given` are the labels that the source gives its files.
const itemsById = new Map(places.map((item) => [item.id, item]));
const examplesOf = new Map(page.examples);
const finalLabel = (row) => ({ keep: row.label, relabel: row.new_label })[row.action] ?? "";

// A row always starts from the source's label, which an earlier correction may have replaced.
function correction(item, label) {
  if (item.given.includes(label)) return { action: "keep", label, new_label: "" };
  return { action: "relabel", label: item.given[0], new_label: label };
}

function decidedLabel(id) {
  const row = itemsById.has(id) && decisionOf(itemsById.get(id));
  return row ? finalLabel(row) : "";
}

// Once a near copy is decided, its label is the suggestion, so that two copies are never led to swap theirs.
function suggestion(item) {
  return item.copies.map(({ id }) => decidedLabel(id)).find(Boolean) ?? item.suggested;
}

function actions(item, shown) {
  const kept = task.hasSwitches ? shown : item.label, suggested = suggestion(item);
  return [
    kept && { key: "K", text: `Keep as ${kept}`, row: correction(item, kept) },
    suggested && suggested !== item.label && { key: "R", text: `Relabel as ${suggested}`, row: correction(item, suggested) },
    { key: "D", text: "Drop", row: { action: "drop", label: item.given[0], new_label: "" } },
  ].filter(Boolean);
}

function comparisons(item) {
  const copies = item.copies.map(({ id, label, split }) => {
    const now = store.decision(id)?.action === "drop" ? "dropped" : decidedLabel(id) || label;
    return { caption: `Near copy in ${split}: ${now}`, ids: [id] };
  });
  const examples = item.compared.map((name) => {
    const role = task.classesIn(item.label).includes(name) || name === item.label ? "Its label" : "Suggested";
    return { caption: `${role}: ${name}`, ids: examplesOf.get(name)?.filter((id) => id !== item.id) ?? [] };
  });
  return [...copies, ...examples.filter(({ ids }) => ids.length)];
}

start({
  takesNewClasses: false,
  keys: { undo: "U", type: "O" },
  words: {
    decision: "decision",
    open: "Not decided",
    unfit: "Not decided since the source changed its label",
    done: "Every image is decided",
    none: "There is nothing to decide",
  },
  rowFor: correction,
  labelIn: finalLabel,
  label: (item) => item.label ?? "",
  fits: (item, row) => item.given.includes(row.label) || item.given.includes(row.new_label) || !row.label,
  offered: (item) => ({
    first: item.given.length > 1 ? item.given : [],
    near: [...item.given, item.label, item.suggested, ...item.copies.map(({ label }) => label)].filter(Boolean),
  }),
  detail: (item, label) => (item.given.length > 1 && item.given.includes(label) ? "on a copy" : ""),
  actions,
  describe: (row) => ({ keep: `Kept as ${row.label}`, relabel: `Relabelled from ${row.label} to ${row.new_label}`, drop: "Dropped" })[row.action],
  comparisons,
});
