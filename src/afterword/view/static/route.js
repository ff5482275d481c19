// What is shown is all in the URL, as #SCREEN?NAME=VALUE, and all data comes through `ask`.

const HELD_ANSWERS = JSON.parse(document.getElementById("answers").textContent);
const IS_REPORT = HELD_ANSWERS !== null;

class Refusal extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

function currentRoute() {
  const [, screen, parameters] = location.hash.match(/^#?([^?]*)\??(.*)/);
  const given = new URLSearchParams(parameters);
  return { screen: screen || "overview", ...Object.fromEntries(given), runs: given.getAll("runs") };
}

function encoded(values) {
  const pairs = Object.entries(values).flatMap(([name, value]) => [value].flat().map((x) => [name, x]));
  return new URLSearchParams(pairs.filter(([, value]) => value != null && value !== "")).toString();
}

/** Return a screen's URL. The choice of runs goes along. */
function link(screen, values = {}) {
  const parameters = encoded({ runs: currentRoute().runs, ...values, screen: null });
  return `#${screen}${parameters && "?"}${parameters}`;
}

/** Return the URL of a sample's episode, group or prompt. */
function linkTo(screen, { run, held_out }, { step, group, member }) {
  return link(screen, { run, held_out, step, group, member: screen === "episode" ? member : null });
}

/** Find a report's answer, by the name that `_key` in report.py gave it. */
function heldAnswer(question, { run, other, held_out, step, group } = {}) {
  const parts = [question, run, other, held_out && "held_out", step, group];
  return HELD_ANSWERS[parts.filter((part) => part != null).join("\n")];
}

/** Ask the server, or look among the answers that a report holds. */
async function ask(question, values = {}) {
  if (IS_REPORT) {
    const answer = heldAnswer(question, values);
    if (!answer) throw new Refusal("This report holds only some of the samples. `afterword view` has them all.");
    return answer;
  }
  const key = sessionStorage.getItem("key");
  const headers = key ? { Authorization: `Bearer ${encodeURIComponent(key)}` } : {};
  const response = await fetch(`api/${question}?${encoded({ ...values, screen: null, runs: null })}`, { headers });
  const answer = await response.json();
  if (!response.ok) throw new Refusal(answer.error, response.status);
  return answer;
}
