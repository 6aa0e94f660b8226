// The trajectory browser: filters, a list of groups, and each group's rollouts side by side.

const SOURCES = JSON.parse(document.getElementById("rollouts").textContent);
const PAGE_SIZE = 15;
const MARKS = { correct: "✓", incorrect: "✗", abstained: "–", ungraded: "?", unlabelled: "•" };
const LABELS = { assistant: "Reply", thinking: "Thinking", tool: "Results", system: "System", user: "User" };
const form = document.getElementById("filters");

const formatLabel = (name) => String(name).replaceAll("_", " ");
const formatCount = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const formatSigned = (value) =>
  Math.abs(value) < 0.0005 ? "0.000" : `${value > 0 ? "+" : "−"}${Math.abs(value).toFixed(3)}`;
const formatPercent = (value) => `${Math.round(100 * value)}%`;
const isDefined = (value) => value !== null && value !== undefined;
const hasUnsupportedSentence = (rollout) => rollout.turns.some((turn) => turn.segments?.length > 1);
const getSource = () => SOURCES[form.elements.source.value];

// The value that a drop-down list filters on, by field name.
const FACETS = {
  step: (group) => group.step,
  tasks: (group) => group.tasks,
  suite: (group) => group.suite,
  budget: (group, rollout) => rollout.budget,
  model: (group, rollout) => (group.step === null ? rollout.name : null),
  outcome: (group, rollout) => rollout.outcome,
  stop_reason: (group, rollout) => rollout.stop_reason,
};

function fillFacets() {
  const { groups } = getSource();
  for (const [name, getValue] of Object.entries(FACETS)) {
    const uniqueValues = new Set(groups.flatMap((group) => group.rollouts.map((rollout) => getValue(group, rollout))));
    const values = [...uniqueValues].filter(isDefined);
    if (typeof values[0] === "number") values.sort((a, b) => a - b);
    const format = name === "stop_reason" ? formatLabel : String;
    const options = values.map((value) => new Option(format(value), value));
    form.elements[name].replaceChildren(new Option("all", ""), ...options);
    form.elements[name].parentElement.hidden = values.length < (["tasks", "suite"].includes(name) ? 2 : 1);
  }
  form.elements.unsupported.checked = false;
  form.elements.unsupported.parentElement.hidden = !groups.some((group) => group.rollouts.some(hasUnsupportedSentence));
  form.elements.order.value = groups[0].step === null ? "" : form.dataset.order;
  form.elements.order.parentElement.hidden = groups[0].step === null;
}

function getSearchText(group, rollout) {
  rollout.text ??= [
    group.task_id,
    group.question,
    ...(group.answers ?? []),
    rollout.reason,
    ...rollout.turns.flatMap((turn) => [turn.text, ...(turn.ids ?? [])]),
    ...(rollout.rubrics ?? []).flatMap((rubric) => [rubric.rubric, rubric.reason]),
  ]
    .join("\n")
    .toLowerCase();
  return rollout.text;
}

function findMatches() {
  const filters = Object.fromEntries(new FormData(form));
  const text = filters.text.trim().toLowerCase();
  const facets = Object.entries(FACETS).filter(([name]) => filters[name]);
  const matchesFilters = (group, rollout) =>
    facets.every(([name, getValue]) => String(getValue(group, rollout)) === filters[name]) &&
    (!filters.unsupported || hasUnsupportedSentence(rollout)) &&
    (!text || getSearchText(group, rollout).includes(text));
  const matches = getSource()
    .groups.filter((group) => !filters.mixed || new Set(group.rollouts.map((rollout) => rollout.outcome)).size > 1)
    .map((group) => ({ group, matching: group.rollouts.filter((rollout) => matchesFilters(group, rollout)) }))
    .filter(({ matching }) => matching.length);
  if (filters.order === "latest") return matches.sort((a, b) => b.group.step - a.group.step);
  if (!filters.order) return matches;
  const sign = filters.order === "lowest" ? 1 : -1;
  const getSortKey = ({ matching }) =>
    Math.min(...matching.map(({ reward }) => (reward === null ? Number.MAX_VALUE : sign * reward)));
  return matches.sort((a, b) => getSortKey(a) - getSortKey(b));
}

// Wraps occurrences of the search text in <mark>.
function highlightMatches(text) {
  const pattern = form.elements.text.value.trim().replace(/[\\^$.*+?()[\]{}|]/g, "\\$&");
  if (!pattern) return text;
  return text.split(new RegExp(`(${pattern})`, "i")).map((part, n) => (n % 2 ? createHtml("mark", {}, part) : part));
}

// The segments of a reply alternate between other text and unsupported sentences.
function renderSegment(segment, index) {
  const attributes = { class: "unsupported", title: "Not supported by the retrieved passages" };
  return index % 2 ? createHtml("span", attributes, highlightMatches(segment)) : highlightMatches(segment);
}

function renderTurn(turn, trained) {
  const isSampled = ["assistant", "thinking", "call"].includes(turn.kind);
  const isTrained = isSampled && trained && turn.text;
  const paragraphs =
    turn.kind === "tool"
      ? turn.text.split("\n").map(highlightMatches)
      : [(turn.segments ?? [turn.text]).map(renderSegment)];
  const text = createHtml(
    "div",
    { class: "text" },
    paragraphs.map((paragraph) => createHtml("p", { dir: "auto" }, paragraph)),
  );
  const label = [turn.tool ?? LABELS[turn.kind] ?? turn.kind, isTrained && createHtml("em", {}, "trained")];
  return createHtml(
    "div",
    { class: `turn ${isSampled ? "sampled" : "context"} ${isTrained ? "trained" : ""}` },
    createHtml("div", { class: "label" }, label),
    turn.text ? text : createHtml("p", { class: "muted" }, "(empty)"),
    turn.ids?.length &&
      createHtml(
        "details",
        { class: "ids" },
        createHtml("summary", {}, formatCount(turn.ids.length, "passage id")),
        turn.ids.map((id) => createHtml("p", {}, highlightMatches(String(id)))),
      ),
  );
}

function renderCitedPassages(passages) {
  const renderPassage = ([rank, text]) =>
    createHtml("p", { dir: "auto" }, !text.startsWith(`[${rank}]`) && `[${rank}] `, text);
  return (
    passages.length &&
    createHtml(
      "details",
      { class: "cited" },
      createHtml("summary", {}, formatCount(passages.length, "cited passage")),
      createHtml("div", { class: "text" }, passages.map(renderPassage)),
    )
  );
}

function renderReward(rollout) {
  const renderRow = (label, value, explanation = "", kind = "") =>
    createHtml(
      "tr",
      { class: kind },
      createHtml("td", {}, label, explanation && createHtml("small", {}, explanation)),
      createHtml("td", {}, formatSigned(value)),
    );
  return (
    rollout.terms?.length &&
    createHtml(
      "table",
      { class: "terms" },
      rollout.terms.map(([label, ...rest]) => renderRow(label.replace(" * ", " × "), ...rest)),
      renderRow("Reward", rollout.reward, "", "total"),
      renderRow("Advantage", rollout.advantage),
    )
  );
}

function renderSupport(rollout) {
  const scores = ["support", "citation_precision", "citation_recall"]
    .filter((name) => isDefined(rollout[name]))
    .map((name) => `${formatLabel(name)} ${formatPercent(rollout[name])}`);
  return scores.length && createHtml("p", { class: "support" }, scores.join(" · "));
}

function renderRollout(rollout, isMatch) {
  const facts = [
    formatCount(rollout.calls, "call"),
    rollout.invalid_calls && `${rollout.invalid_calls} invalid`,
    rollout.failures && `${rollout.failures} failed`,
    rollout.length &&
      `${formatCount(rollout.length, "token")} written` +
        (isDefined(rollout.reference_length) ? ` (reference ${Math.round(rollout.reference_length)})` : ""),
    ...(rollout.notes ?? []),
  ];
  const getGrade = (rubric) => (rubric.met === null ? "ungraded" : rubric.met ? "correct" : "incorrect");
  return createHtml(
    "article",
    { class: isMatch ? "rollout" : "rollout unmatched" },
    createHtml(
      "header",
      {},
      createHtml("h4", {}, rollout.name),
      createHtml("span", { class: `badge ${rollout.outcome}` }, `${MARKS[rollout.outcome]} ${rollout.outcome}`),
    ),
    createHtml(
      "p",
      { class: "muted" },
      `Stop: ${formatLabel(rollout.stop_reason)} · ${facts.filter(Boolean).join(" · ")}`,
    ),
    createHtml(
      "div",
      {},
      renderReward(rollout),
      rollout.untrained_because && createHtml("p", { class: "muted" }, `Not trained on: ${rollout.untrained_because}.`),
    ),
    createHtml(
      "div",
      { class: "reasons" },
      renderSupport(rollout),
      rollout.reason &&
        createHtml("p", { dir: "auto" }, createHtml("strong", {}, "Grader: "), highlightMatches(rollout.reason)),
      (rollout.rubrics ?? []).map((rubric) =>
        createHtml(
          "p",
          {},
          createHtml("span", { class: `mark ${getGrade(rubric)}`, title: getGrade(rubric) }, MARKS[getGrade(rubric)]),
          " ",
          highlightMatches(rubric.rubric),
          rubric.reason && createHtml("span", { class: "muted" }, " — ", highlightMatches(rubric.reason)),
        ),
      ),
    ),
    createHtml(
      "div",
      {},
      rollout.turns.map((turn) => renderTurn(turn, rollout.trained)),
      renderCitedPassages(rollout.cited_passages),
    ),
  );
}

function renderGroupSummary(group, matching) {
  const budgets = [...new Set(group.rollouts.map((rollout) => rollout.budget))].join(", ");
  const rewards = matching.map(({ reward }) => reward ?? NaN).filter(Number.isFinite);
  const range = [...new Set([Math.min(...rewards), Math.max(...rewards)].map(formatSigned))].join(" to ");
  const labels = [
    group.answerable === false && "unanswerable",
    group.step !== null && `step ${group.step}`,
    group.suite !== "tasks" && group.suite,
    `budget ${budgets}`,
    rewards.length && `reward ${range}`,
  ];
  const renderMark = (rollout) => {
    const isUnsupported = hasUnsupportedSentence(rollout);
    const classes = ["mark", rollout.outcome, isUnsupported && "flagged", !matching.includes(rollout) && "unmatched"];
    const title = `${rollout.name}: ${rollout.outcome}${isUnsupported ? ", with an unsupported sentence" : ""}`;
    return createHtml("span", { class: classes.filter(Boolean).join(" "), title }, MARKS[rollout.outcome]);
  };
  return createHtml(
    "summary",
    {},
    createHtml("span", { class: "question", dir: "auto" }, highlightMatches(group.question)),
    createHtml("span", { class: "muted" }, labels.filter(Boolean).join(" · ")),
    createHtml("span", { class: "marks" }, group.rollouts.map(renderMark)),
  );
}

function renderTask(group) {
  return createHtml(
    "div",
    { class: "task-info" },
    group.answerable === false
      ? createHtml("p", {}, "The passages do not answer this question, so abstaining is correct.")
      : group.answers?.length &&
          createHtml("p", {}, createHtml("strong", {}, "Gold answer: "), highlightMatches(group.answers.join(" | "))),
    createHtml(
      "details",
      {},
      createHtml(
        "summary",
        {},
        "Prompt of task ",
        highlightMatches(String(group.task_id)),
        group.may_call === false && " · calls forbidden",
      ),
      group.prompt.map((turn) => renderTurn(turn, false)),
    ),
    group.note && createHtml("p", { class: "note" }, group.note),
  );
}

// Scrolls the containers inside an expanded group to the matches. The page does not move while the user is typing.
function revealMatches(item) {
  for (const details of item.querySelectorAll(".ids:has(mark)")) details.open = true;
  for (const container of item.querySelectorAll(".text:has(mark, .unsupported)")) {
    const target = container.querySelector("mark") ?? container.querySelector(".unsupported");
    const offset = target.getBoundingClientRect().top - container.getBoundingClientRect().top;
    const height = container.clientHeight;
    if (offset + target.offsetHeight > height) container.scrollTop = offset - height / 3;
  }
  const rollouts = item.querySelector(".rollouts");
  const { left, right } = rollouts.querySelector(".rollout:not(.unmatched)").getBoundingClientRect();
  const bounds = rollouts.getBoundingClientRect();
  if (right > bounds.right + 1) rollouts.scrollLeft = left - bounds.left;
}

function renderGroup({ group, matching }) {
  const item = createHtml("details", { class: "group" }, renderGroupSummary(group, matching));
  // Rendered lazily on the first toggle, since one group can contain a megabyte of text.
  const renderBody = () => {
    const rollouts = group.rollouts.map((rollout) => renderRollout(rollout, matching.includes(rollout)));
    item.append(renderTask(group), createHtml("div", { class: "rollouts", tabindex: 0 }, rollouts));
    revealMatches(item);
  };
  item.addEventListener("toggle", renderBody, { once: true });
  return item;
}

function renderResults() {
  const matches = findMatches();
  const [list, more] = ["groups", "more"].map((id) => document.getElementById(id));
  const rollouts = matches.reduce((sum, { matching }) => sum + matching.length, 0);
  document.getElementById("count").textContent = matches.length
    ? `${formatCount(rollouts, "rollout")} in ${formatCount(matches.length, "group")}`
    : "No rollout on this page passes these filters.";
  more.onclick = () => {
    list.append(...matches.slice(list.children.length, list.children.length + PAGE_SIZE).map(renderGroup));
    more.hidden = list.children.length >= matches.length;
  };
  list.replaceChildren();
  more.onclick();
  if (matches.length) list.firstChild.open = true;
}

if (form) {
  form.onsubmit = (event) => {
    event.preventDefault();
    const group = document.querySelector(".group");
    const match = group?.querySelector(".rollout:not(.unmatched) mark") ?? group?.querySelector("mark");
    match?.scrollIntoView({ block: "center", inline: "nearest" });
  };
  form.oninput = (event) => {
    if (event.target.name === "source") fillFacets();
    renderResults();
  };
  fillFacets();
  renderResults();
}
