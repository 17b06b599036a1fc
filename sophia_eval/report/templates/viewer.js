// Choosing a run, its arms and a question.
const byId = (id) => document.getElementById(id);
const views = JSON.parse(byId("views").textContent);
const view = () => views[byId("run").selectedIndex];
const chosen = () => [...byId("arms").querySelectorAll("input")].flatMap((box, arm) => (box.checked ? [arm] : []));
const varies = (values, arms) => new Set(arms.map((arm) => values[arm])).size > 1;
let listed = [];

// "Steering" is any chosen sophia arm, or any chosen arm at all where none is. The first arm is greedy.
function filters(arms) {
  const own = arms.filter((arm) => view().arms[arm].startsWith("sophia"));
  const right = (question, arm) => question.verdicts[arm] === "correct";
  const steered = (question, verdict) => (own.length ? own : arms).some((arm) => right(question, arm) === verdict);
  return {
    "": () => true,
    differ: (question) => varies(question.texts, arms),
    fixed: (question) => !right(question, 0) && steered(question, true),
    broken: (question) => right(question, 0) && steered(question, false),
    looping: (question) => question.loops,
    cut: (question) => arms.some((arm) => question.verdicts[arm] === "cut off"),
  };
}

async function unpack(question) {
  const bytes = Uint8Array.from(atob(question.packed), (letter) => letter.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"))).json();
}

async function drawQuestion() {
  const at = byId("pick").selectedIndex;
  const question = listed[at];
  const whole = question && (await unpack(question));
  if (question !== listed[byId("pick").selectedIndex]) return; // the reader has moved on
  const responses = (whole ? chosen() : []).map((arm) =>
    response(view().arms[arm], question.verdicts[arm], whole.texts[question.texts[arm]], whole.tokens[arm], whole.steps[arm]),
  );
  const longest = Math.max(...responses.map((each) => each.tokens));
  byId("question").textContent = whole ? `${whole.question}\nGold: ${whole.gold}` : "";
  byId("strips").replaceChildren(...responses.flatMap((each) => drawStrip(each, longest)));
  byId("texts").replaceChildren(...(responses.length ? [drawBranch(responses)] : []));
  byId("count").textContent = question ? `${at + 1} of ${listed.length}` : "No question matches.";
}

// It stays on its question if it can. Otherwise it opens where the verdicts differ, or else the texts.
function drawList() {
  const [arms, current] = [chosen(), listed[byId("pick").selectedIndex]];
  listed = view().questions.filter(filters(arms)[byId("filter").value]);
  const wishes = [(each) => each === current, (each) => varies(each.verdicts, arms), (each) => varies(each.texts, arms)];
  byId("pick").replaceChildren(...listed.map((each) => new Option(each.title)));
  byId("pick").selectedIndex = wishes.map((wish) => listed.findIndex(wish)).find((at) => at >= 0) ?? 0;
  drawQuestion();
}

function drawArms() {
  const { arms } = view();
  const few = arms.filter((name, arm) => arms.length <= 4 || !arm || name.startsWith("sophia"));
  byId("arms").replaceChildren(
    ...arms.map((name) => {
      const box = Object.assign(element("input", ""), { type: "checkbox", checked: few.slice(0, 4).includes(name) });
      return element("label", "", box, ` ${name}`);
    }),
  );
  drawList();
}

function move(by) {
  byId("pick").selectedIndex = Math.max(0, Math.min(listed.length - 1, byId("pick").selectedIndex + by));
  drawQuestion();
}

byId("run").onchange = drawArms;
byId("filter").onchange = byId("arms").onchange = drawList;
byId("pick").onchange = drawQuestion;
byId("previous").onclick = () => move(-1);
byId("next").onclick = () => move(1);
document.onkeydown = (event) => {
  const by = { j: 1, k: -1 }[event.key];
  if (by && !event.ctrlKey && !event.metaKey && !event.altKey) move(by);
};
drawArms();
