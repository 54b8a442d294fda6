// The one owner of a page's decisions. It knows nothing of the DOM.
//
// A decision is a row of the file without its image_id and path, such as { label: "cat", action: "add" }.
// Each image has its own record under its own key, so two tabs that decide different images never overwrite each other:
//   path
//   first      the decision that was already applied when the record began, if any
//   steps      the decisions made since, as { row, at, by }; the last one counts
//   downloads  each decision that went into a file, as { row, at, replaces }
const WITHDRAWN = { action: "withdraw" };
const DAY = 24 * 60 * 60 * 1000;
const RECORDS = "shardline/decision/", ABOUT = "shardline/about/", FILE_NAMES = "shardline/file/";

const same = (one, other) => ["action", "label", "new_label"].every((name) => (one?.[name] ?? "") === (other?.[name] ?? ""));
const lastRow = (record) => record.steps.at(-1)?.row ?? record.first ?? WITHDRAWN;
const isDownloaded = (record) => same(lastRow(record), record.downloads.at(-1)?.row);

// JSON values in localStorage or sessionStorage. What the browser refuses to keep is held in memory.
class Shelf {
  unkept = new Map();

  constructor(kind) {
    try {
      this.storage = globalThis[kind];
    } catch {
      // The browser's settings forbid storage, so every value ends up in `unkept`.
    }
  }

  keys(prefix) {
    return [...new Set([...Object.keys(this.storage ?? {}), ...this.unkept.keys()])].filter((key) => key.startsWith(prefix));
  }

  get(key) {
    return this.unkept.has(key) ? this.unkept.get(key) : JSON.parse(this.storage?.getItem(key) ?? null);
  }

  // A value of null removes the key.
  set(key, value) {
    if (this.#write(key, value) || (!this.unkept.size && this.#makeRoom() && this.#write(key, value))) this.unkept.delete(key);
    else this.unkept.set(key, value);
  }

  #write(key, value) {
    try {
      if (value === null) this.storage.removeItem(key);
      else this.storage.setItem(key, JSON.stringify(value));
      return true;
    } catch {
      return false;
    }
  }

  // Only decisions that have been in a file for a day make way.
  #makeRoom() {
    const old = this.keys(RECORDS).filter((key) => {
      const record = this.get(key);
      return isDownloaded(record) && record.downloads.at(-1).at < Date.now() - DAY;
    });
    old.forEach((key) => this.#write(key, null));
    return old.length > 0;
  }
}

class Store {
  #records = new Map();

  // `about` names the work and its file. `applied` are the rows in force when the page was `made`.
  // `unlisted` has more of those by id, which stay out of the file unless this browser has a record of the image.
  // `author` stands for one tab with one page, and can undo only its own steps.
  constructor(shelf, about, { applied = [], unlisted = {}, made = 0, author = "" } = {}) {
    Object.assign(this, { shelf, about, unlisted, made, author, prefix: `${RECORDS}${about.key}/` });
    this.applied = new Map(applied.map(({ image_id, path, ...row }) => [image_id, { path, row }]));
    this.reload();
  }

  // Takes in what other tabs have stored.
  reload() {
    this.#records.clear();
    for (const key of this.shelf.keys(this.prefix)) this.#load(key.slice(this.prefix.length));
  }

  ids() {
    return [...new Set([...this.applied.keys(), ...this.#records.keys()])];
  }

  path(id) {
    return (this.#records.get(id) ?? this.applied.get(id)).path;
  }

  decision(id) {
    const row = this.#row(id);
    return row.action === WITHDRAWN.action ? undefined : row;
  }

  // How far the image's decision has got: "new", "downloaded", "applied", or "" when there is nothing to tell.
  progress(id) {
    const record = this.#records.get(id), applied = this.applied.get(id)?.row, row = this.#row(id);
    if (record && !same(row, record.downloads.at(-1)?.row ?? applied ?? record.first ?? WITHDRAWN)) return "new";
    if (same(row, applied)) return "applied";
    return applied || this.decision(id) ? "downloaded" : "";
  }

  countNew() {
    return [...this.#records.keys()].filter((id) => this.progress(id) === "new").length;
  }

  decide(id, path, row) {
    const record = this.#load(id) ?? { path, first: this.applied.get(id)?.row, steps: [], downloads: [] };
    const at = Math.max(Date.now(), (this.#lastStep()?.at ?? 0) + 1);
    this.#save(id, { ...record, path, steps: [...record.steps, { row, at, by: this.author }] });
    this.shelf.set(ABOUT + this.about.key, this.about);
  }

  canUndo() {
    return Boolean(this.#lastStep());
  }

  // Takes back this author's latest step, and returns its image's id.
  undo() {
    this.reload();
    const id = this.#lastStep()?.id;
    if (!id) return undefined;
    const record = this.#records.get(id), steps = record.steps.slice(0, -1);
    this.#save(id, steps.length || record.downloads.length ? { ...record, steps } : null);
    return id;
  }

  // The first work to be downloaded keeps the plain name, and any other gets its own.
  fileName() {
    const { key, file, suffix } = this.about;
    return (this.shelf.get(FILE_NAMES + file) ?? key) === key ? `${file}.csv` : `${file}-${suffix}.csv`;
  }

  // Returns the CSV of every decision, applied ones included, and notes them as downloaded.
  download() {
    this.reload();
    const { key, file, columns } = this.about, lines = [columns];
    if (!this.shelf.get(FILE_NAMES + file)) this.shelf.set(FILE_NAMES + file, key);
    for (const id of this.ids().sort()) {
      const record = this.#records.get(id), row = this.#row(id);
      // A withdrawal needs a row only if a run may have seen the decision.
      if (!this.decision(id) && !this.applied.has(id) && !record.first && !record.downloads.length) continue;
      lines.push(columns.map((name) => ({ ...row, image_id: id, path: this.path(id) })[name] ?? ""));
      if (record && !isDownloaded(record)) {
        this.#save(id, { ...record, downloads: [...record.downloads, { row, at: Date.now(), replaces: this.#inForce(id) }] });
      }
    }
    return `\ufeff${lines.map((cells) => `${cells.map(csvCell).join(",")}\r\n`).join("")}`;
  }

  // The stores of other work whose page this one has replaced, with decisions that are in no file.
  stranded() {
    return this.shelf.keys(ABOUT).map((key) => this.shelf.get(key))
      .filter((about) => about.key !== this.about.key && about.place === this.about.place)
      .map((about) => new Store(this.shelf, about))
      .filter((store) => store.countNew());
  }

  #row(id) {
    const record = this.#records.get(id);
    return record ? lastRow(record) : this.applied.get(id)?.row ?? WITHDRAWN;
  }

  #inForce(id) {
    return this.applied.get(id)?.row ?? this.unlisted[id];
  }

  #load(id) {
    const record = this.shelf.get(this.prefix + id);
    if (record && !this.#isOverruled(id, record)) this.#records.set(id, record);
    else this.#records.delete(id);
    return this.#records.get(id);
  }

  // After the download, a run applied a decision that this browser never saw, as from a colleague or an edited file.
  #isOverruled(id, record) {
    const applied = this.#inForce(id), last = record.downloads.at(-1);
    if (!applied || !isDownloaded(record) || last.at > this.made) return false;
    return !same(applied, last.replaces) && !record.downloads.some(({ row }) => same(applied, row));
  }

  #save(id, record) {
    this.shelf.set(this.prefix + id, record);
    this.#load(id);
  }

  #lastStep() {
    let last;
    for (const [id, { steps }] of this.#records) {
      const step = steps.at(-1);
      if (step?.by === this.author && step.at > (last?.at ?? 0)) last = { id, at: step.at };
    }
    return last;
  }
}

function csvCell(text) {
  const inert = /^[=+\-@\t\r']/.test(text) ? `'${text}` : text; // or a spreadsheet would run it
  return `"${inert.replaceAll('"', '""')}"`;
}
