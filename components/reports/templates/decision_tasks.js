// All that depends on the task: how a label is spelt, offered and typed. It knows nothing of the DOM.
//
// choices({ first, near, shown, added }) gives the buttons, as { text, label, key }. The labels `first` lead, `near` are
// likely ones, `shown` is the image's label now, and `added` are the classes that the user has made.
// typed(text, { shown, added }) gives { matches, isExact, fault }, where each match is a { text, label }.
const DIGITS = 9, MOST_CHOICES = 12, MOST_MATCHES = 6, LONGEST_CLASS = 100;

const distinct = (values) => [...new Set(values)];
const folded = (text) => text.normalize("NFKC").trim().toLowerCase();
const numbered = (choices) => choices.map((choice, place) => ({ ...choice, key: place < DIGITS ? String(place + 1) : "" }));

// Python's order. A browser's own differs for emoji and rare scripts.
function byCodePoint(one, other) {
  const padded = (text) => [...text].map((letter) => letter.codePointAt(0).toString(16).padStart(6, "0")).join("");
  return padded(one) < padded(other) ? -1 : 1;
}

function oneClass({ classes, separator, none }) {
  return {
    prompt: "Type a class",
    classesIn: (label) => [label],
    withClass: (name) => name,
    choices({ first, near, added }) {
      const names = distinct([...first, ...added, ...(classes.length <= DIGITS ? classes : near)]);
      return numbered(names.slice(0, MOST_CHOICES).map((name) => ({ text: name, label: name })));
    },
    typed(text, { shown, added }) {
      const wanted = folded(text);
      const rank = (name) => [name === text.trim(), folded(name) === wanted, folded(name).startsWith(wanted), true].indexOf(true);
      const names = [...classes, ...added].filter((name) => folded(name).includes(wanted)).sort((one, other) => rank(one) - rank(other));
      return {
        matches: names.slice(0, MOST_MATCHES).map((name) => ({ text: name, label: this.withClass(name, shown) })),
        isExact: names.length > 0 && rank(names[0]) < 2,
        fault: names.length ? "" : `There is no class “${text.trim()}”.`,
      };
    },
    // Why a file could not name a new class so, or nothing.
    faultInName(name) {
      if (name.includes(separator) || folded(name) === none) return `A class cannot hold ${separator} or be called ${none}.`;
      if (/[\p{Cc}\p{Cs}\u200b\ufeff]/u.test(name)) return "A class cannot hold invisible characters.";
      return name.length > LONGEST_CLASS ? `A class has at most ${LONGEST_CLASS} characters.` : "";
    },
  };
}

function severalClasses(spelling) {
  const { classes, separator, none } = spelling;
  const classesIn = (label) => (!label || label === none ? [] : label.split(separator));
  const labelOf = (names) => distinct(names).sort(byCodePoint).join(separator) || none;
  const one = oneClass(spelling);
  return {
    ...one,
    prompt: "Type a label to add",
    hasSwitches: true,
    classesIn,
    withClass: (name, shown) => labelOf([...classesIn(shown), name]),
    // The file's reader takes these for other ways to write no label, or several.
    faultInName(name, added) {
      if (["no label", "none", "-", "[]"].includes(name.toLowerCase())) return `Choose ${none} for an image that has none.`;
      const isKnown = (part) => [...classes, ...added].includes(part.replace(/^[ '"]+|[ '"]+$/g, ""));
      const isList = [/[,;+/&]/, " "].some((mark) => name.replace(/^[[\]]+|[[\]]+$/g, "").split(mark).every(isKnown));
      return isList || name.includes(separator) ? "Add one label at a time." : one.faultInName(name);
    },
    choices({ first, near, shown, added }) {
      const on = classesIn(shown), likely = classes.length <= DIGITS ? classes : [...first, ...near].flatMap(classesIn);
      const switches = distinct([...likely, ...added.slice(0, MOST_CHOICES), ...on]).map((name) => ({
        text: name,
        isOn: on.includes(name),
        label: labelOf(on.includes(name) ? on.filter((other) => other !== name) : [...on, name]),
      }));
      return [...numbered(switches), { text: none, key: "0", isOn: shown === none, label: none }];
    },
  };
}

function oneNumber() {
  const LARGEST = 1e15, SIGNIFICANT = 7; // as in label_numbers.py
  const refused = (fault) => ({ matches: [], isExact: true, fault });
  return {
    prompt: "Type a number",
    isNumeric: true,
    classesIn: () => [],
    choices: ({ first, near }) => distinct([...first, ...near]).map((name) => ({ text: name, label: name, key: "" })),
    typed(text) {
      const plain = folded(text).replace("\u2212", "-"), number = Number(plain.replace(",", ".")) + 0;
      if (!/^[+-]?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?$/.test(plain) || Math.abs(number) > LARGEST) {
        return refused("Write a number, such as 2 or -0.5.");
      }
      if (/^[+-]?[1-9]\d{0,2},\d{3}$/.test(plain)) return refused(`Write ${plain.replace(",", "")} or ${plain.replace(",", ".")}.`);
      const label = Number.isInteger(number)
        ? String(number)
        : number.toLocaleString("en-US", { useGrouping: false, maximumSignificantDigits: SIGNIFICANT });
      return { matches: [{ text: label, label }], isExact: true, fault: "" };
    },
  };
}

const TASKS = { class: oneClass, set: severalClasses, number: oneNumber };
