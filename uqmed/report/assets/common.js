// The page's data, and making elements of it. The scripts are joined into one module, this one first.

const byId = (id) => document.getElementById(id);
const { columns, rows, pictures, colours, structures, judged, units, lesions, texts, numbers } = JSON.parse(byId("data").textContent);

// Strings among the children become text, never markup: case names come from the user's files.
function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

// Not `disabled`, which would take the keyboard's focus away on the last page or case.
function setAvailable(id, available) {
  byId(id).ariaDisabled = String(!available);
}

function formatNumber(value) {
  const whole = Math.abs(value) >= 99.95 || Number.isInteger(value);
  return whole ? Math.round(value).toLocaleString("en") : value.toPrecision(3);
}

// One structure of one case, with its numbers by name.
function unitOf(index, structure) {
  const cell = units[index]?.[structure];
  if (!cell) return null;
  const [state, reason, promise, failed, ...values] = cell;
  const named = Object.fromEntries(numbers.map((name, at) => [name, values[at]]));
  return { state, failed, reason: texts[reason], promise: texts[promise], ...named };
}

function facts(pairs) {
  return pairs.map(([name, ...content]) => element("div", {}, element("dt", {}, name), element("dd", {}, ...content)));
}

function decisionTag(decision) {
  return element("span", { className: `tag ${decision}` }, decision);
}

function cellContent(row, index) {
  const value = row.cells[index];
  const { kind, key } = columns[index];
  if (value === null) return ["–"];
  if (kind === "text") return [value];
  if (kind === "classes") {
    const wrong = key === "predicted_class" && row.failed ? [element("strong", { className: "bad" }, "wrong "), " "] : [];
    return [...wrong, value.replaceAll("|", " · ")];
  }
  if (kind === "decision") return [decisionTag(value)];
  if (kind === "share") return [`${(100 * value).toFixed(1)}%`];
  if (key === "quality" && row.failed && structures.length < 2) return [element("strong", { className: "bad" }, "failed "), formatNumber(value)];
  return index in row.ranges ? [formatNumber(value), " ", element("small", {}, row.ranges[index])] : [formatNumber(value)];
}
