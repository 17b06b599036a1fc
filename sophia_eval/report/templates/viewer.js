// Choosing a run, its arms and a question. The choice lives in the address, and the page is drawn from that alone.
const byId = (id) => document.getElementById(id);
const views = JSON.parse(byId("views").textContent);
const varies = (values, arms) => new Set(arms.map((arm) => values[arm])).size > 1;
let shown = { listed: [], responses: [] };

// "Steering" is any chosen recipe, or any chosen arm at all where none is. The first arm is greedy.
function filters(view, arms) {
  const own = arms.filter((arm) => view.steers[arm]);
  const right = (question, arm) => question.verdicts[arm] === "correct";
  const steered = (question, verdict) => (own.length ? own : arms).some((arm) => right(question, arm) === verdict);
  return new Map(Object.entries({
    differ: (question) => varies(question.texts, arms),
    fixed: (question) => !right(question, 0) && steered(question, true),
    broken: (question) => right(question, 0) && steered(question, false),
    looping: (question) => question.loops,
    cut: (question) => arms.some((arm) => question.verdicts[arm] === "cut off"),
  }));
}

// What the address asks for. Without a question, it opens where the verdicts differ, or else the texts.
function choice() {
  const asked = new URLSearchParams(location.hash.slice(1));
  const run = views[Number(asked.get("run"))] ? Number(asked.get("run")) : 0;
  const view = views[run];
  const all = view.arms.map((_, arm) => arm);
  const usual = all.filter((arm) => all.length <= 4 || !arm || view.steers[arm] || !view.steers.includes(true)).slice(0, 4);
  const arms = asked.has("arm") ? all.filter((arm) => asked.getAll("arm").includes(view.arms[arm])) : usual;
  const filter = filters(view, arms).get(asked.get("show"));
  const listed = view.questions.filter(filter ?? (() => true));
  const wishes = [(each) => each.id === asked.get("question"), (each) => varies(each.verdicts, arms), (each) => varies(each.texts, arms)];
  const at = wishes.map((wish) => listed.findIndex(wish)).find((place) => place >= 0) ?? 0;
  return { run, view, arms, show: filter ? asked.get("show") : "", listed, at, responses: [] };
}

function go(changes) {
  const now = { run: shown.run, question: shown.listed[shown.at]?.id, show: shown.show, arm: shown.arms.map((arm) => shown.view.arms[arm]), ...changes };
  const pairs = Object.entries(now).flatMap(([name, value]) => [value].flat().map((each) => [name, each]));
  const none = now.arm?.length === 0 ? [["arm", ""]] : [];
  history.pushState(null, "", `#${new URLSearchParams([...pairs.filter(([, value]) => value), ...none])}`);
  draw();
}

async function unpack(question) {
  const bytes = Uint8Array.from(atob(question.packed), (letter) => letter.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"))).json();
}

async function draw() {
  const now = (shown = choice());
  const { view, arms, listed, at } = now;
  byId("run").value = now.run;
  byId("filter").value = now.show;
  byId("pick").replaceChildren(...listed.map((each) => new Option(each.title, each.id)));
  byId("pick").selectedIndex = at;
  if (byId("arms").dataset.run !== String(now.run)) {
    const box = (value) => Object.assign(element("input", ""), { type: "checkbox", value });
    byId("arms").replaceChildren(...view.arms.map((name) => element("label", "", box(name), ` ${name}`)));
    byId("arms").dataset.run = now.run;
  }
  byId("arms").querySelectorAll("input").forEach((box, arm) => (box.checked = arms.includes(arm)));
  const question = listed[at];
  const whole = question && (await unpack(question));
  if (now !== shown) return; // the reader has moved on
  now.responses = (whole ? arms : []).map((arm) =>
    response(view.arms[arm], question.verdicts[arm], whole.texts[question.texts[arm]], whole.responses[arm]),
  );
  const longest = Math.max(...now.responses.map((each) => each.tokens));
  byId("question").textContent = whole ? `${whole.question}\nGold: ${whole.gold}` : "";
  byId("strips").replaceChildren(...now.responses.flatMap((each) => drawStrip(each, longest)));
  byId("texts").replaceChildren(...(now.responses.length ? [drawBranch(now.responses)] : []));
  byId("count").textContent = question ? `${at + 1} of ${listed.length}` : "No question matches.";
  byId("steered").disabled = !now.responses.some((each) => each.steered);
  if (byId("question").getBoundingClientRect().top < 0) byId("arms").scrollIntoView();
}

// The response that the reader last went into, or else the last of those that qualify, which is seldom greedy's.
const current = (some) => some.find((each) => each.bands.some((band) => band.matches(".here"))) ?? some.at(-1);

function nextSteered() {
  const made = current(shown.responses.filter((each) => each.steered));
  const steps = made?.steps.flatMap((step, at) => (step.flags.includes("steered") ? [at] : [])) ?? [];
  if (steps.length) goTo(made, steps.find((at) => at > made.at) ?? steps[0]);
}

const move = (by) => shown.listed[shown.at + by] && go({ question: shown.listed[shown.at + by].id });
const toAnswer = () => shown.responses.length && goTo(current(shown.responses), Infinity);
const KEYS = new Map([["j", () => move(1)], ["k", () => move(-1)], ["s", nextSteered], ["a", toAnswer]]);

byId("run").onchange = () => go({ run: Number(byId("run").value), question: null, arm: null });
byId("filter").onchange = () => go({ show: byId("filter").value });
byId("pick").onchange = () => go({ question: byId("pick").value });
byId("arms").onchange = () => go({ arm: [...byId("arms").querySelectorAll(":checked")].map((box) => box.value) });
for (const [id, key] of Object.entries({ next: "j", previous: "k", steered: "s", answer: "a" })) byId(id).onclick = KEYS.get(key);
document.onkeydown = (event) => {
  if (!event.ctrlKey && !event.metaKey && !event.altKey) KEYS.get(event.key)?.();
};
new ResizeObserver(() => byId("viewer").style.setProperty("--bar", `${byId("bar").offsetHeight}px`)).observe(byId("bar"));
addEventListener("popstate", draw);
addEventListener("pageshow", () => draw().then(() => location.hash.includes("question=") && byId("arms").scrollIntoView()));
