// The first screen: each run's verdict and findings, and the curves of all of them together.

async function overviewScreen(route, shown) {
  const failures = [];
  const runs = [];
  for (const { name, colour } of shown) {
    try {
      runs.push({ ...(await ask("overview", { run: name })), colour });
    } catch (error) {
      if (!(error instanceof Refusal)) throw error;
      failures.push(notice(h("b", name), ` cannot be shown. ${error.message}`));
    }
  }
  const main = charts(runs, true);
  const nodes = [
    failures,
    h("div.verdicts", runs.map(verdictCard)),
    main.length > 0 && [
      h("h2", "Curves", !IS_REPORT && h("span.hint", "Click one to read that step's samples.")),
      h("div.charts", main),
      details("Every other metric", () => h("div.charts", charts(runs, false))),
      details("Where the time went", () => h("div.columns", runs.map(timeTable))),
    ],
    runs.length > 0 && details("Settings", () => settingsTable(runs, () => true)),
  ];
  return { nodes, isBehind: runs.some((run) => run.is_behind) };
}

function verdictCard(run) {
  const { algorithm, model, steps } = run.settings;
  const about = [`step ${run.step}${steps ? ` of ${steps}` : ""}`, algorithm, model].filter(Boolean);
  const [, claim = "", evidence] = run.verdict.match(/^(.*?\.(?= |$))?(.*)/s);
  return h(`section.card.verdict.${run.learning}`,
    h("h1", dot(run.colour), run.name, h("span.hint", about.join(" · "))),
    h("p.claim", claim),
    evidence.split(/ (?=Task \S+: |Found: )/).map((part) => h("p.soft", prose(part))),
    run.findings.map((finding) => findingNote(run, claim, finding)),
    run.damaged > 0 && notice(`${counted(run.damaged, "line")} of its metrics could not be read.`));
}

function findingNote(run, claim, { kind, step, until, message, task }) {
  const when = until == null ? `Since step ${step}` : `Steps ${step} to ${until}`;
  const disagreeing = { run: run.name, task, held_out: 1, step: run.evaluated, sort: "disagreement" };
  const [label, values] = kind === "reward_gamed"
    ? ["Read where the reward and the check disagree most", disagreeing]
    : ["Read the samples", { run: run.name, task, step: IS_REPORT ? null : Math.min(step, run.step) }];
  const text = message.replace(claim, "").trim();
  return h("p.finding", h("b", `${when}. `), prose(text), " ",
    h("a", { href: link("samples", values) }, label));
}

/** Draw the main curves, or the others. The tasks of a single run share a chart. */
function charts(runs, areMain) {
  const isMain = (name) => runs.some((run) => run.curves[name]?.title);
  const found = new Map();
  for (const run of runs) {
    const tasks = [...new Set(Object.values(run.curves).flatMap((curve) => curve.task ?? []))].sort();
    for (const name of Object.keys(run.curves).sort()) {
      const curve = run.curves[name];
      if (isMain(name) !== areMain) continue;
      const { title = name, rank = 0, task } = runs.map((x) => x.curves[name]).find((x) => x?.title) ?? {};
      const byTask = task != null && runs.length === 1;
      const heading = byTask ? title.replace(/ of the task .*/s, ", by task") : title;
      const held_out = name.startsWith("eval/") ? 1 : null;
      const sort = name.endsWith("/check/mean") ? "disagreement" : null;
      const target = (index) => link("samples", { run: run.name, held_out, step: curve.steps[index], task, sort });
      if (!found.has(heading)) found.set(heading, { heading, rank, lines: [] });
      found.get(heading).lines.push({
        ...curve,
        label: byTask ? task : run.name,
        colour: byTask ? COLOURS[(tasks.indexOf(task) + 1) % COLOURS.length] : run.colour,
        target: IS_REPORT ? null : target,
      });
    }
  }
  const ordered = [...found.values()].sort((a, b) => a.rank - b.rank || a.heading.localeCompare(b.heading));
  return ordered.map(({ heading, lines }) => chart(heading, lines));
}

function timeTable(run) {
  const total = Object.values(run.seconds).reduce((a, b) => a + b, 0);
  const rows = Object.entries(run.seconds).map(([phase, seconds]) =>
    h("tr", h("td", phase), h("td", h("meter", { value: seconds, max: total })), h("td.number", `${formatted(seconds)} s`)));
  return h("table", h("tr", h("th", { colspan: 3 }, dot(run.colour), run.name)), rows);
}

/** Show the settings whose values, one for each run, pass a test. */
function settingsTable(runs, isWanted) {
  const names = [...new Set(runs.flatMap((run) => Object.keys(run.settings)))].sort();
  const rows = names
    .map((name) => [name, runs.map((run) => run.settings[name] ?? "–")])
    .filter(([name, values]) => isWanted(name, values))
    .map(([name, values]) => h("tr", h("th", name), values.map((value) => h("td", value))));
  if (!rows.length) return h("p.soft", "None.");
  return h("table.settings", h("tr", h("td"), runs.map((run) => h("th", dot(run.colour), run.name))), rows);
}
