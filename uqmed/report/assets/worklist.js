// Cases × structures, worst first, a page at a time.

const WORK_PAGE = 20;
const NUMBERED = 30; // structures, up to which a cell has room for a number
const work = { page: 0 };
const isDense = judged.length > NUMBERED;

// The structures of a case that need a person, worst first.
function toReview(index) {
  const urgency = (unit) => (unit.state === "finding" ? -1 : (unit.expected_dice ?? 2));
  const doubted = judged.filter((at) => ["finding", "review"].includes(unitOf(index, at)?.state));
  return doubted.sort((a, b) => urgency(unitOf(index, a)) - urgency(unitOf(index, b)));
}

// The case and the structure after those in the viewer.
function nextToReview() {
  const own = toReview(viewer.index);
  const next = own[own.indexOf(viewer.structure) + 1];
  if (next !== undefined) return [viewer.index, next];
  const index = rows.findIndex((_, at) => at > viewer.index && toReview(at).length);
  return index < 0 ? [] : [index, toReview(index)[0]];
}

function workCell(index, structure) {
  const unit = unitOf(index, structure);
  if (!unit) return element("td");
  const number = unit.expected_dice !== null && !isDense ? String(Math.round(100 * unit.expected_dice)) : "";
  const words = `${structures[structure].name}: ${unit.reason || { accept: "accepted", none: "not found" }[unit.state]}`;
  const properties = { href: "#viewer", className: `${unit.state}${unit.failed ? " failed" : ""}`, title: words, ariaLabel: words };
  // Only what needs a person is a stop for the keyboard.
  const link = element("a", { ...properties, tabIndex: unit.reason ? 0 : -1 }, unit.state === "finding" ? "!" : number);
  Object.assign(link.dataset, { case: index, structure });
  return element("td", {}, link);
}

function workRow(index) {
  const link = element("a", { href: "#viewer" }, rows[index].cells[0]);
  link.dataset.case = index;
  const isError = rows[index].decision === "error";
  const cells = isError ? [element("td", { colSpan: judged.length, className: "why bad", title: rows[index].reason }, rows[index].reason)] : judged.map((at) => workCell(index, at));
  const why = rows[index].decision === "review" ? rows[index].reason : "";
  if (!isDense) cells.push(element("td", { className: "why", title: why }, why));
  return element("tr", {}, element("th", { scope: "row", title: rows[index].cells[0] }, link), ...cells);
}

function showWork(page) {
  const last = Math.max(Math.ceil(rows.length / WORK_PAGE) - 1, 0);
  work.page = Math.min(Math.max(page, 0), last);
  const shown = [...rows.keys()].slice(work.page * WORK_PAGE, (work.page + 1) * WORK_PAGE);
  byId("worklist").tBodies[0].replaceChildren(...shown.map(workRow));
  byId("work-count").textContent = `${Math.min(work.page * WORK_PAGE + 1, rows.length)} to ${work.page * WORK_PAGE + shown.length} of ${rows.length}`;
  setAvailable("previous-work", work.page > 0);
  setAvailable("next-work", work.page < last);
}

function startWorklist() {
  const headings = judged.map((at) =>
    element("th", { scope: "col", title: structures[at].name }, element("span", {}, structures[at].name), swatch(structures[at].colour)),
  );
  byId("worklist").className = isDense ? "dense" : judged.length > 6 ? "upright" : "";
  // A dense table has no room for numbers or reasons, so the worst are listed below it.
  byId(isDense ? "work-numbers" : "worst")?.remove();
  if (!isDense) headings.push(element("th", { scope: "col", className: "why" }, "Why"));
  byId("next-structure").onclick = () => openCase(...nextToReview());
  byId("worklist").tHead.append(element("tr", {}, element("th", { scope: "col" }, "Case"), ...headings));
  byId("previous-work").onclick = () => showWork(work.page - 1);
  byId("next-work").onclick = () => showWork(work.page + 1);
  showWork(0);
}
