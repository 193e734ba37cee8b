"use strict";
// The marks and the keys. Everything else is links and forms.
const all = (selector) => [...document.querySelectorAll(selector)];
const one = (selector) => document.querySelector(selector);
const STORED = `tokloom marks ${document.body.dataset.result}`;
const marks = () => JSON.parse(localStorage.getItem(STORED) ?? "[]");

function store(origins) {
  localStorage.setItem(STORED, JSON.stringify(origins));
  showMarks();
}

function showMarks() {
  const marked = new Set(marks());
  for (const box of all("[data-origin]")) box.checked = marked.has(box.dataset.origin);
  one("#marked").textContent = marked.size || "";
  for (const button of all("#download, #clear")) button.disabled = !marked.size;
}

function listMarks(table) {
  for (const text of marks()) {
    const { source, file, index, line } = JSON.parse(text);
    const [row, box, link] = [table.insertRow(), document.createElement("input"), document.createElement("a")];
    link.textContent = line === null ? `${file}[${index}]` : `${file}:${line}`;
    link.href = `${table.dataset.record}&${new URLSearchParams({ source, file, index })}`;
    Object.assign(box, { type: "checkbox", ariaLabel: `Mark ${link.textContent}` }).dataset.origin = text;
    Object.assign(row.insertCell(), { className: "tick" }).append(box);
    Object.assign(row.insertCell(), { className: "name" }).append(link);
  }
  one("#clear").onclick = () => store([]);
  one("#download").onclick = () => {
    const href = URL.createObjectURL(new Blob(marks().map((origin) => `${origin}\n`)));
    Object.assign(document.createElement("a"), { href, download: "marks.jsonl" }).click();
  };
}

function move(step) {
  const links = all(".list td.name a");
  const row = document.activeElement.closest("tr");
  const at = links.findIndex((link) => link.closest("tr") === row);
  links[at < 0 ? 0 : at + step]?.focus();
}

const KEYS = {
  "/": () => one("#search")?.select(),
  j: () => move(1),
  k: () => move(-1),
  m: () => (document.activeElement.closest("tr") ?? one("header"))?.querySelector("[data-origin]")?.click(),
  n: () => one("[rel=next]")?.click(),
  p: () => one("[rel=prev]")?.click(),
};

addEventListener("keydown", (event) => {
  const isTyping = event.target.matches("select, input:not([type=checkbox])");
  if (event.key === "Escape") event.target.blur();
  if (isTyping || event.ctrlKey || event.metaKey || event.altKey || !Object.hasOwn(KEYS, event.key)) return;
  event.preventDefault();
  KEYS[event.key]();
});
addEventListener("change", ({ target }) => {
  const origin = target.dataset.origin;
  if (origin) store([...marks().filter((other) => other !== origin), ...(target.checked ? [origin] : [])]);
});
addEventListener("storage", showMarks);
addEventListener("pageshow", showMarks);

if (one("#marks")) listMarks(one("#marks"));
showMarks();
one(".hit")?.scrollIntoView({ block: "center" });
