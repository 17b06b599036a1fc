// Drawing responses. Their text reaches the page through text nodes only, so nothing in it can become markup.
const WORDS = { fired: "gate fired", steered: "steered", overran: "overran", repeat: "repeats" };

function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  for (const child of children) made.append(child);
  return made;
}

const stateClass = (state) => (state === null ? "" : `state-${state % COLOURS}`);
const tagsOf = (step) => [...(step.state === null ? [] : [`C${step.state}`]), ...step.flags.map((flag) => WORDS[flag])];
const names = (responses) => responses.map((each) => each.name).join(", ");

// Offsets count code points, as Python does.
function response(name, verdict, text, tokens, rows) {
  const steps = rows.map(([start, end, size, state, bits]) => ({
    start, end, size, state, flags: FLAGS.filter((_, bit) => (bits >> bit) & 1),
  }));
  return { name, verdict, tokens, steps, letters: Array.from(text), blocks: [] };
}

function drawStrip(made, longest) {
  const band = (classes, size, title, start) => {
    const drawn = Object.assign(element("span", classes.join(" ")), { title: `${title}: ${size} tokens` });
    drawn.style.flexGrow = size;
    drawn.onclick = () => (made.blocks.find((each) => each.end > start) ?? made.blocks.at(-1))?.drawn.focus();
    return drawn;
  };
  const bands = made.steps.map((step, at) =>
    band([stateClass(step.state), ...step.flags], step.size, [`Step ${at + 1}`, ...tagsOf(step)].join(" · "), step.start),
  );
  const rest = made.tokens - made.steps.reduce((sum, step) => sum + step.size, 0);
  const strip = element("div", "strip", ...bands, band(["outside"], rest, "Outside the reasoning", made.steps.at(-1)?.end ?? 0));
  strip.style.width = `${(100 * made.tokens) / longest}%`;
  return [element("span", "", element("b", "", made.name), ` ${made.verdict}, ${made.tokens} tokens`), strip];
}

// Letters [from, to), which these responses share, step by step. A mark that only some have carries their names.
function drawShared(responses, from, to) {
  const edges = responses.flatMap((each) => each.steps.flatMap((step) => [step.start, step.end]));
  const cuts = [...new Set([from, to, ...edges.filter((at) => from < at && at < to)])].sort((one, other) => one - other);
  return cuts.slice(1).flatMap((end, at) => {
    const text = responses[0].letters.slice(cuts[at], end).join("").trim();
    const steps = responses.map((each) => each.steps.find((step) => step.start <= cuts[at] && cuts[at] < step.end));
    const marks = steps.map((step) => (step ? tagsOf(step) : ["outside the reasoning"]));
    const tags = [...new Set(marks.flat())].map((tag) => {
      const having = responses.filter((_, place) => marks[place].includes(tag));
      return having.length < responses.length ? `${tag} (${names(having)})` : tag;
    });
    const steered = steps.every((step) => step?.flags.includes("steered")) ? "steered" : "";
    const drawn = element("div", `block ${stateClass(steps[0]?.state ?? null)} ${steered}`, element("span", "tags", tags.join(" · ")), text);
    drawn.tabIndex = -1;
    if (!text) return [];
    for (const each of responses) each.blocks.push({ end, drawn });
    return [drawn];
  });
}

// The text that these responses share is drawn once. Where they part, each way gets a column, which may part again.
function drawBranch(responses, from = 0) {
  const { letters } = responses[0];
  let parting = from;
  while (parting < letters.length && responses.every((each) => each.letters[parting] === letters[parting])) parting++;
  const ways = new Map();
  for (const each of responses) ways.set(each.letters[parting], [...(ways.get(each.letters[parting]) ?? []), each]);
  const word = letters.slice(from, parting).findLastIndex((letter) => /\s/.test(letter));
  const to = ways.size > 1 ? from + word + 1 : parting;
  const shared = drawShared(responses, from, to);
  const branch = element("section", "branch", element("h3", "", names(responses)), ...shared);
  if (ways.size > 1) branch.append(element("div", "ways", ...[...ways.values()].map((some) => drawBranch(some, to))));
  branch.style.flexGrow = new Set(responses.map((each) => each.letters.join(""))).size;
  return branch;
}
