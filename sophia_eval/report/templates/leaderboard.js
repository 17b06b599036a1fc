const rankings = [...document.querySelectorAll(".ranking")];
const [words, unbeaten, count] = ["words", "unbeaten", "count"].map((id) => document.getElementById(id));

// The first and last columns are names. In the others, greedy's dash stands for no difference from itself.
function sortBy(heading) {
  const table = heading.closest("table");
  const named = !heading.previousElementSibling || !heading.nextElementSibling;
  const sign = heading.ariaSort === "ascending" ? -1 : 1;
  const compare = (one, other) => (named ? one.localeCompare(other) : (parseFloat(one) || 0) - (parseFloat(other) || 0));
  const cell = (row) => row.cells[heading.cellIndex].textContent;
  table.tBodies[0].append(...[...table.tBodies[0].rows].sort((one, other) => sign * compare(cell(one), cell(other))));
  for (const each of table.tHead.rows[0].cells) each.ariaSort = null;
  heading.ariaSort = sign > 0 ? "ascending" : "descending";
}

function filter() {
  const wanted = words.value.toLowerCase().split(/\s+/);
  for (const ranking of rankings) {
    const rows = [...ranking.querySelectorAll("tbody tr")];
    for (const row of rows) {
      const about = `${ranking.querySelector("h3").textContent} ${row.cells[0].textContent}`.toLowerCase();
      const beaten = row.lastElementChild.textContent !== "none";
      row.hidden = !wanted.every((word) => about.includes(word)) || (unbeaten.checked && beaten);
    }
    ranking.hidden = rows.every((row) => row.hidden);
  }
  count.textContent = `${document.querySelectorAll(".ranking tbody tr:not([hidden])").length} shown`;
}

for (const heading of document.querySelectorAll(".ranking th")) {
  const button = Object.assign(document.createElement("button"), { onclick: () => sortBy(heading) });
  button.append(...heading.childNodes);
  heading.append(button);
}
words.oninput = unbeaten.onchange = filter;
filter();
