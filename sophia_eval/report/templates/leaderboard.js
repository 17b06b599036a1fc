// Sorting and filtering. The choice lives in the address, and the page is drawn from that alone.
const sections = [...document.querySelectorAll("main .table")];
const [words, unbeaten, count] = ["words", "unbeaten", "count"].map((id) => document.getElementById(id));
const rowsOf = sections.map((section) => [...section.querySelectorAll("tbody tr")]);
const headingsOf = (section) => [...section.querySelector("thead tr:last-child").cells];
const asked = () => new URLSearchParams(location.hash.includes("=") ? location.hash.slice(1) : "");

function compare(one, other) {
  const [first, second] = [one, other].map((text) => (text === "–" ? 0 : parseFloat(text))); // a dash is no difference
  return Number.isNaN(first - second) ? one.localeCompare(other) : first - second;
}

function draw() {
  const now = asked();
  if (words.value !== (now.get("filter") ?? "")) words.value = now.get("filter") ?? "";
  unbeaten.checked = now.has("unbeaten");
  const wanted = words.value.toLowerCase().split(/\s+/);
  sections.forEach((section, at) => {
    const [column, way] = (now.get(`sort${at}`) ?? "").split("-");
    const headings = headingsOf(section);
    const cell = (row) => row.cells[column].textContent;
    const sign = headings[column] ? { ascending: 1, descending: -1 }[way] : undefined;
    const rows = sign ? rowsOf[at].toSorted((one, other) => sign * compare(cell(one), cell(other))) : rowsOf[at];
    section.querySelector("tbody").append(...rows);
    headings.forEach((each, place) => (each.ariaSort = sign && place === Number(column) ? way : null));
    const shared = [...section.querySelectorAll("h3, .groups")].map((each) => each.textContent).join(" ");
    for (const row of rows) {
      const about = `${shared} ${row.textContent.replace(/\s+/g, " ")}`.toLowerCase();
      const named = section.closest(".rankings") ? `${shared} ${row.cells[0].textContent}`.toLowerCase() : about;
      const beaten = section.closest(".rankings") && row.lastElementChild.textContent !== "none";
      row.hidden = !wanted.every((word) => named.includes(word)) || (unbeaten.checked && Boolean(beaten));
    }
    section.hidden = rows.every((row) => row.hidden);
  });
  const visible = rowsOf.flat().filter((row) => !row.hidden).length;
  count.textContent = visible < rowsOf.flat().length ? `${visible} of ${rowsOf.flat().length} rows` : "";
}

function change(name, value, how = "pushState") {
  const now = asked();
  value ? now.set(name, value) : now.delete(name);
  history[how](null, "", `#${now}`);
  draw();
}

// A heading sorts upwards, then downwards, and then gives the page's own order back.
sections.forEach((section, at) => {
  if (section.closest(".fixed")) return;
  headingsOf(section).forEach((heading, column) => {
    const next = () => ({ ascending: `${column}-descending`, descending: "" })[heading.ariaSort] ?? `${column}-ascending`;
    const button = Object.assign(document.createElement("button"), { onclick: () => change(`sort${at}`, next()) });
    button.append(...heading.childNodes);
    heading.append(button);
  });
});
words.oninput = () => change("filter", words.value, asked().has("filter") ? "replaceState" : "pushState");
unbeaten.onchange = () => change("unbeaten", unbeaten.checked ? "1" : "");
for (const event of ["popstate", "pageshow"]) addEventListener(event, draw);
