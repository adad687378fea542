// The table of cases. Only one page of it is ever in the document, so thousands of cases open at once.

const PAGE = 15;
const FILTERS = {
  all: () => true,
  review: (row) => row.decision === "review",
  accept: (row) => row.decision === "accept",
  error: (row) => row.decision === "error",
  failed: (row) => row.failed,
  missed: (row) => row.failed && row.decision === "accept",
  pictured: (_, index) => index in pictures,
};
const collator = new Intl.Collator("en", { numeric: true });
const table = { listed: [], page: 0, column: null, descending: false };

const isNumeric = ({ kind }) => kind === "number" || kind === "share";

function compareRows(first, second) {
  const [a, b] = [rows[first].cells[table.column], rows[second].cells[table.column]];
  // Empty cells come last in either direction.
  if (a === null || b === null) return (a === null) - (b === null);
  return (isNumeric(columns[table.column]) ? a - b : collator.compare(a, b)) * (table.descending ? -1 : 1);
}

function listRows() {
  const [words, filter] = [byId("search").value.trim().toLowerCase(), FILTERS[byId("filter").value]];
  const holdsWords = (cell) => typeof cell === "string" && cell.toLowerCase().includes(words);
  table.listed = [...rows.keys()].filter((at) => filter(rows[at], at) && [...rows[at].cells, rows[at].reason].some(holdsWords));
  if (table.column !== null) table.listed.sort(compareRows);
  showPage(0);
}

function sortBy(column) {
  table.descending = table.column === column && !table.descending;
  table.column = column;
  [...byId("table").tHead.rows[0].cells].forEach((heading, at) => {
    heading.ariaSort = at !== column ? null : table.descending ? "descending" : "ascending";
  });
  listRows();
}

function showHeadings() {
  const headings = columns.map((column, at) => {
    const button = element("button", { type: "button", onclick: () => sortBy(at) }, column.title);
    return element("th", { scope: "col", className: isNumeric(column) ? "number" : "" }, button);
  });
  byId("table").tHead.append(element("tr", {}, ...headings));
}

function tableRow(index) {
  const row = rows[index];
  const link = element("a", { href: "#viewer" }, row.cells[0]);
  link.dataset.case = index;
  const cells = columns.map((column, at) =>
    element("td", { className: isNumeric(column) ? "number" : "" }, ...cellContent(row, at)),
  );
  cells[0] = element("th", { scope: "row", className: "name" }, link);
  // A case that could not be run has no numbers, so its message takes their place.
  const firstNumber = columns.findIndex(({ kind }) => kind === "decision") + 1;
  if (row.decision === "error") {
    cells.splice(firstNumber, Infinity, element("td", { colSpan: columns.length - firstNumber }, row.reason));
  }
  return element("tr", { title: row.reason, ariaCurrent: String(index === viewer.index) }, ...cells);
}

function showPage(page) {
  const count = table.listed.length;
  const last = Math.max(Math.ceil(count / PAGE) - 1, 0);
  table.page = Math.min(Math.max(page, 0), last);
  const first = table.page * PAGE;
  const shown = table.listed.slice(first, first + PAGE);
  byId("table").tBodies[0].replaceChildren(...shown.map(tableRow));
  const [from, to, of] = [first + 1, first + shown.length, count].map(formatNumber);
  byId("count").textContent = count ? `${from} to ${to} of ${of}` : "No case matches";
  setAvailable("previous-page", table.page > 0);
  setAvailable("next-page", table.page < last);
  setAvailable("previous-case", neighbour(-1) !== undefined);
  setAvailable("next-case", neighbour(1) !== undefined);
}

// The viewer steps through the table as it is sorted and filtered.
function neighbour(step) {
  return table.listed[table.listed.indexOf(viewer.index) + step];
}
