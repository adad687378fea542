// One structure of one case: its numbers, its lesions, and its most doubtful place in three planes.

const planesOf = (picture) => picture?.planes?.[viewer.structure];

function describeStructure(index, structure) {
  const unit = unitOf(index, structure);
  const state = { finding: "review", none: "not found" }[unit?.state] ?? unit?.state ?? "not judged";
  const [name, caseId] = [structures[structure]?.name ?? String(structure + 1), rows[index].cells[0]];
  byId("case-title").replaceChildren(element("bdi", {}, name), " in ", element("bdi", {}, caseId), " ", decisionTag(state));
  byId("case-reason").textContent = unit?.reason ?? "";
  byId("case-facts").replaceChildren(...facts(unit ? structureFacts(unit, rows[index].unit) : []));
}

function structureFacts(unit, volumeUnit) {
  const shown = (key) => unit[key] !== null && formatNumber(unit[key]);
  const length = volumeUnit === "mm³" ? "mm" : "pixels";
  const range = shown("volume_lower") ? ` (${shown("volume_lower")} to ${shown("volume_upper")})` : "";
  const pairs = [
    ["Expected Dice", shown("expected_dice")],
    ["Usual Dice", shown("usual_dice")],
    ["Lower bound", shown("dice_lower")],
    ["Volume", shown("volume") && `${shown("volume")} ${volumeUnit}${range}`],
    ["Margins", shown("margin_in_mm") && shown("margin_out_mm") && `${shown("margin_in_mm")} ${length} in, ${shown("margin_out_mm")} out`],
    ["Guarantee", unit.promise],
    ["True Dice", shown("dice") && `${shown("dice")}${unit.failed ? ", failed" : ""}`],
    ["True volume", shown("true_volume")],
  ];
  return pairs.filter(([, words]) => words);
}

function showLesions(index, structure) {
  const own = (lesions[index] ?? []).filter((one) => structure === null || one.structure === structures[structure]?.name);
  const shown = {
    Lesion: (one) => `${one.structure} ${one.lesion}`,
    Status: (one) => one.status,
    Decision: (one) => (one.decision ? decisionTag(one.decision) : "–"),
    "Chance of being true": (one) => (one.chance === null ? "–" : `${Math.round(100 * one.chance)}%`),
    Volume: (one) => `${formatNumber(one.volume)} ${rows[index].unit}`,
    ...(own[0]?.place.length && { "Place (LPS, mm)": (one) => one.place.join(", ") }),
    ...(own[0]?.is_true !== null && { "In the label": (one) => (one.is_true ? "yes" : "no") }),
  };
  const head = element("tr", {}, ...Object.keys(shown).map((title) => element("th", { scope: "col" }, title)));
  const lines = own.map((one) => element("tr", {}, ...Object.values(shown).map((cell) => element("td", {}, cell(one)))));
  const list = element("table", { className: "compact" }, element("thead", {}, head), element("tbody", {}, ...lines));
  byId("case-lesions").replaceChildren(...(own.length ? [list] : []));
}

function showPlanes(picture) {
  const { views = [], where } = planesOf(picture) ?? {};
  const figures = views.map(({ plane, slice, aspect }) => {
    const title = `${plane ? `${plane[0].toUpperCase()}${plane.slice(1)} slice` : "Slice"} ${slice + 1}`;
    return element("figure", {}, element("figcaption", {}, title), Object.assign(blankCanvas(aspect), { ariaLabel: title }));
  });
  byId("planes").replaceChildren(...figures);
  const others = [...new Set(views.flatMap(({ present }) => present))].filter((at) => at !== viewer.structure);
  const switches = where ? outlinesOf(picture).map(outlineSwitch).reverse() : [];
  byId("planes-legend").replaceChildren(...switches, ...structureLinks(others.sort((a, b) => a - b)));
  const state = unitOf(viewer.index, viewer.structure)?.state;
  const isLeftOut = picture?.planes && state && state !== "none";
  const absence = isLeftOut ? "To stay small, this file holds three planes only of each case's worst structures." : "";
  byId("planes-note").textContent = where ? `The red marks show ${where}.` : absence;
}

async function drawPlanes(picture, turn) {
  const views = planesOf(picture)?.views ?? [];
  const images = await Promise.all(views.map(({ input, masks }) => Promise.all([input, masks].map(loadImage))));
  if (turn !== viewer.drawing) return;
  byId("planes").querySelectorAll("canvas").forEach((canvas, at) => {
    const [{ present, mark, edges }, [input, masks]] = [views[at], images[at]];
    paint(canvas, input);
    drawStructures(canvas, maskPlanes(masks, present, null), bitOf(picture, "prediction"), viewer.structure);
    drawOutlines(canvas, picture, maskPlanes(masks, present, viewer.structure));
    drawMark(canvas, mark);
    drawEdges(canvas, edges);
  });
}
