// Cases × structures, worst first, a page at a time.

const WORK_PAGE = 20;
const NUMBERED = 30; // structures, up to which a cell has room for a number
const work = { page: 0 };

function workCell(index, structure) {
  const unit = unitOf(index, structure);
  if (!unit) return element("td");
  const number = unit.expected_dice !== null && judged.length <= NUMBERED ? String(Math.round(100 * unit.expected_dice)) : "";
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
  const cells = isError ? [element("td", { colSpan: judged.length }, rows[index].reason)] : judged.map((at) => workCell(index, at));
  return element("tr", {}, element("th", { scope: "row", title: rows[index].cells[0] }, link), ...cells);
}

function showWork(page) {
  const last = Math.max(Math.ceil(rows.length / WORK_PAGE) - 1, 0);
  work.page = Math.min(Math.max(page, 0), last);
  const shown = [...rows.keys()].slice(work.page * WORK_PAGE, (work.page + 1) * WORK_PAGE);
  byId("worklist").tBodies[0].replaceChildren(...shown.map(workRow));
  byId("work-count").textContent = `${work.page * WORK_PAGE + 1} to ${work.page * WORK_PAGE + shown.length} of ${rows.length}`;
  setAvailable("previous-work", work.page > 0);
  setAvailable("next-work", work.page < last);
}

function startWorklist() {
  const headings = judged.map((at) =>
    element("th", { scope: "col", title: structures[at].name }, element("span", {}, structures[at].name), swatch(structures[at].colour)),
  );
  byId("worklist").className = judged.length > NUMBERED ? "dense" : judged.length > 8 ? "upright" : "";
  byId("worklist").tHead.append(element("tr", {}, element("th", { scope: "col" }, "Case"), ...headings));
  byId("previous-work").onclick = () => showWork(work.page - 1);
  byId("next-work").onclick = () => showWork(work.page + 1);
  showWork(0);
}
