// Filters the page's list of texts, and draws only those that are shown. Users' text reaches the
// page as text nodes, never as markup. audit.html holds the data: each row is an Article and its tags.
"use strict";

const byId = (id) => document.getElementById(id);
const { rows, tags, step } = JSON.parse(byId("data").textContent);
const [form, list, more] = ["filters", "texts", "more"].map(byId);
const menus = new Map();
let matching = rows;
let pattern = null;
let plainTexts = null;

function element(name, properties, ...children) {
  const made = Object.assign(document.createElement(name), properties);
  for (const child of children) made.append(child);
  return made;
}

// The page's own marks, which are citations and verdicts, are no part of the text to search.
const isMark = (piece) => typeof piece !== "string" && ["citation", "verdict"].includes(piece[1]);
const textOf = (piece) => (typeof piece === "string" ? piece : isMark(piece) ? "" : piece[0]);
const lineText = (line) => line.map(textOf).join("");

// Returns a pattern for a whole word or phrase. In scripts without spaces, a word may start anywhere.
function wordPattern(query) {
  if (!query) return null;
  const unspaced = ["Han", "Hiragana", "Katakana", "Thai", "Lao", "Khmer", "Myanmar"];
  const letter = `(?:(?![${unspaced.map((x) => `\\p{scx=${x}}`).join("")}])[\\p{L}\\p{M}\\p{N}])`;
  const boundary = `(?:(?<!${letter})|(?!${letter}))`;
  const literal = query
    .replace(/[\\^$.*+?()[\]{}|]/g, "\\$&")
    .replace(/\s+/g, "\\s+")
    .replace(/['\u2019]/g, "['\u2019]");
  // The boundaries are slow to test, so they are tested only after the literal has been found.
  return new RegExp(`${literal}(?<=${boundary}${literal})${boundary}`, "giu");
}

// Returns the nodes for a part of a line that starts at `offset`, with the matches in it marked.
function marked(text, offset, matches) {
  const nodes = [];
  let done = 0;
  for (const match of matches) {
    const start = Math.max(match.index - offset, 0);
    const end = Math.min(match.index + match[0].length - offset, text.length);
    if (start >= end) continue;
    nodes.push(text.slice(done, start), element("mark", {}, text.slice(start, end)));
    done = end;
  }
  return [...nodes, text.slice(done)];
}

function pageMark([text, className, id, target]) {
  const link = target && { href: `#${target}`, ...(id && { id }) };
  return element(link ? "a" : "span", { className, dir: "ltr", ...link }, text);
}

function paragraph(line) {
  const matches = pattern ? [...lineText(line).matchAll(pattern)] : [];
  const made = element("p", { dir: "auto" });
  let offset = 0;
  for (const piece of line) {
    const nodes = marked(textOf(piece), offset, matches);
    if (typeof piece === "string") made.append(...nodes);
    else if (isMark(piece)) made.append(pageMark(piece));
    else made.append(element("span", { className: piece[1], title: piece[2] }, ...nodes));
    offset += textOf(piece).length;
  }
  return made;
}

function article([header, lines, footers, isFlagged]) {
  const about = header.flatMap((part) => [" · ", element("bdi", {}, part)]).slice(1);
  return element(
    "article",
    isFlagged ? { className: "flagged" } : {},
    element("header", {}, ...about),
    ...lines.flatMap(([label, line]) => [
      ...(label ? [element("h3", { className: "label" }, element("bdi", {}, label))] : []),
      paragraph(line),
    ]),
    ...footers.map((line) => element("footer", {}, line)),
  );
}

function showMore(count) {
  const start = list.childElementCount;
  for (const [content] of matching.slice(start, start + count)) list.append(article(content));
  more.hidden = list.childElementCount === matching.length;
}

function applyFilters() {
  const wanted = [...menus.values()].filter((menu) => menu.value).map((menu) => Number(menu.value));
  pattern = wordPattern(form.word.value.trim());
  if (pattern) plainTexts ??= rows.map(([[, lines]]) => lines.map(([, line]) => lineText(line)).join("\0"));
  matching = rows.filter(
    ([, own], row) =>
      wanted.every((tag) => own.includes(tag)) &&
      (!pattern || plainTexts[row].search(pattern) >= 0),
  );
  const [found, total] = [matching, rows].map((x) => x.length.toLocaleString("en"));
  form.count.value = `${found} of ${total} texts`;
  list.replaceChildren();
  showMore(step);
  if (byId("list").getBoundingClientRect().top < 0) byId("list").scrollIntoView();
}

function addMenus() {
  const counts = tags.map(() => 0);
  for (const [, own] of rows) for (const tag of own) counts[tag] += 1;
  const order = new Intl.Collator("en", { numeric: true });
  for (const name of new Set(tags.map(([name]) => name))) {
    const options = [...tags.keys()]
      .filter((tag) => tags[tag][0] === name)
      .sort((a, b) => order.compare(tags[a][1], tags[b][1]))
      .map((tag) => new Option(`${tags[tag][1]} (${counts[tag].toLocaleString("en")})`, tag));
    menus.set(name, element("select", { name }, new Option("any", ""), ...options));
    form.word.parentElement.before(element("label", {}, name, menus.get(name)));
  }
}

// Lists the texts that hold `word`, and have the `chosen` value in each menu.
function listTexts(chosen, word) {
  for (const [name, menu] of menus) {
    const tag = tags.findIndex((tag) => tag[0] === name && tag[1] === chosen[name]);
    menu.value = tag < 0 ? "" : tag;
  }
  form.word.value = word;
  applyFilters();
  byId("list").scrollIntoView();
}

// Turns the names in a table's first column into buttons that list the texts behind each row.
function link(table, show) {
  for (const cell of table.querySelectorAll("td:first-child")) {
    const name = cell.textContent;
    const properties = { onclick: () => show(name), title: "List these texts" };
    cell.replaceChildren(element("button", properties, name));
  }
}

addMenus();
for (const table of document.querySelectorAll(".words")) {
  link(table, (word) => listTexts(JSON.parse(table.dataset.tags), word));
}
if (menus.has("Cited document")) {
  link(document.querySelector(".documents"), (name) => listTexts({ "Cited document": name }, ""));
}
form.oninput = applyFilters;
form.onsubmit = (event) => event.preventDefault();
byId("next").onclick = () => showMore(step);
byId("all").onclick = () => showMore(Infinity);
byId("unfiltered").remove();
form.hidden = false;
applyFilters();
