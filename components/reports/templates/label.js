// The labelling page's rules. decision_view.js says what each one is for.
const MOST_GUESSES = 5;
const answer = (item, label) => ({ action: "add", label });

start({
  takesNewClasses: true,
  keys: {},
  words: { decision: "answer", open: "Not answered", done: "Every image is answered", none: "There is nothing to label" },
  rowFor: answer,
  labelIn: (row) => row.label,
  label: (item) => item.guesses?.[0]?.[0] ?? "",
  fits: () => true,
  offered: (item) => ({ first: item.guesses.slice(0, MOST_GUESSES).map(([label]) => label), near: [] }),
  detail(item, label) {
    const share = item.guesses.find(([guess]) => guess === label)?.[1];
    return typeof share === "number" ? `${Math.round(100 * share)}%` : "";
  },
  actions: (item, shown) => [
    ...(shown ? [{ key: "Enter", text: `Accept ${shown}`, row: answer(item, shown) }] : []),
    { key: "?", text: "Skip", row: { action: "skip", label: "" } },
  ],
  describe: (row) => (row.action === "skip" ? "Skipped" : `Labelled ${row.label}`),
  comparisons: () => [],
});
