// Text from a run reaches the page through text nodes only, so nothing in a trace can become markup.
const byId = (id) => document.getElementById(id);
const views = JSON.parse(byId("views").textContent);
const WORDS = { fired: "gate fired", steered: "steered", overran: "overran", repeat: "repeats" };
let listed = [];

function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

function drawBlock(block) {
  const stated = block.state !== null;
  const tags = [...(stated ? [`C${block.state}`] : []), ...block.flags.map((flag) => WORDS[flag])];
  const [before, after] = block.text;
  return element(
    "div",
    ["block", stated ? `state-${block.state % COLOURS}` : "", ...block.flags].join(" "),
    element("span", "tags", block.step ? tags.join(" · ") : "outside the reasoning"),
    ...(after === undefined
      ? [before.trim()]
      : [before.trimStart(), element("span", "parting", "parts from greedy ▸"), after.trimEnd()]),
  );
}

function drawQuestion() {
  const at = byId("pick").selectedIndex;
  const question = listed[at];
  byId("count").textContent = question ? `${at + 1} of ${listed.length}` : "No question matches.";
  byId("question").textContent = question ? `${question.text}\nGold: ${question.gold}` : "";
  byId("columns").replaceChildren(
    ...(question?.columns ?? []).map((column) => {
      const heading = element("h3", "", `${column.condition}: ${column.verdict}, ${column.tokens} tokens`);
      return element("section", "", heading, ...column.blocks.map(drawBlock));
    }),
  );
}

function drawList() {
  const filter = byId("filter").value;
  listed = views[byId("run").selectedIndex].questions.filter((each) => !filter || each.filters.includes(filter));
  byId("pick").replaceChildren(...listed.map((each) => new Option(`${each.index}: ${each.text.slice(0, 60)}`)));
  drawQuestion();
}

function move(by) {
  byId("pick").selectedIndex = Math.max(0, Math.min(listed.length - 1, byId("pick").selectedIndex + by));
  drawQuestion();
}

byId("run").onchange = byId("filter").onchange = drawList;
byId("pick").onchange = drawQuestion;
byId("previous").onclick = () => move(-1);
byId("next").onclick = () => move(1);
document.onkeydown = (event) => {
  const by = { j: 1, k: -1 }[event.key];
  if (by && !event.ctrlKey && !event.metaKey && !event.altKey) move(by);
};
drawList();
