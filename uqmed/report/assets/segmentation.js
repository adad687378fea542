// What the viewer shows of a segmentation: all structures in their colours, or one with its bounds, also in three planes.

function outlineSwitch(name) {
  const box = element("input", { type: "checkbox", checked: !viewer.hidden.has(name) });
  box.onchange = () => {
    viewer.hidden[box.checked ? "delete" : "add"](name);
    drawSlice();
  };
  return element("label", {}, box, swatch(OUTLINES[name].colour), OUTLINES[name].label);
}

function categoricalPanels(picture) {
  const bit = (name) => 1 << picture.bits.indexOf(name);
  const legend = (entries) => [element("div", { className: "legend" }, ...entries)];
  const masks = (images, slice) => maskPlanes(images.masks, picture.present[slice], viewer.structure);
  const coloured = (name) => ({
    title: OUTLINES[name].label,
    draw(canvas, images, slice) {
      paint(canvas, images.close_up ?? images.input);
      drawStructures(canvas, masks(images, slice), bit(name));
    },
  });
  const given = Object.keys(OUTLINES).filter((name) => picture.bits.includes(name));
  const fills = Object.values(FILLS).filter((fill) => fill !== FILLS.confused || picture.structures > 1);
  const outlines = {
    title: "Outlines",
    below: legend(given.map(outlineSwitch).reverse()),
    draw(canvas, images, slice) {
      paint(canvas, images.close_up ?? images.input);
      const planes = masks(images, slice);
      for (const name of given) if (!viewer.hidden.has(name)) drawOutline(canvas, planes, bit(name), OUTLINES[name]);
    },
  };
  const errors = {
    title: "Errors",
    below: legend(fills.map((fill) => element("span", {}, swatch(`rgb(${fill.rgb})`), fill.label))),
    draw(canvas, images, slice) {
      paint(canvas, images.close_up ?? images.input, "grayscale(1)");
      paint(canvas, errorMap(masks(images, slice), bit("prediction"), bit("reference")));
    },
  };
  const entropy = {
    title: "Uncertainty (entropy)",
    below: scaleLegend(formatNumber(picture.top), "nats"),
    draw: (canvas, images) => paint(canvas, heatMap(images.uncertainty)),
  };
  const shapes = viewer.structure === null ? ["prediction", "reference"].filter((name) => given.includes(name)).map(coloured) : [outlines];
  const close = [...shapes, ...(given.includes("reference") ? [errors] : []), entropy];
  return [inputPanel(picture), ...close.map((panel) => ({ ...panel, aspect: picture.close_up?.aspect }))];
}

function firstSlice(picture, structure) {
  const showing = [...picture.slices.keys()].filter((slice) => picture.present?.[slice].includes(structure));
  return showing.length && !showing.includes(picture.start) ? showing[Math.floor(showing.length / 2)] : picture.start;
}

function showNames(present) {
  const links = present.filter((at) => structures.length > 1 && structures[at]).map((at) => {
    const link = element("a", { href: "#viewer" }, swatch(structures[at].colour), element("bdi", {}, structures[at].name));
    Object.assign(link.dataset, { case: viewer.index, structure: at });
    return link;
  });
  byId("names").replaceChildren(...links);
}

function describeStructure(index, structure) {
  const unit = unitOf(index, structure);
  const state = { finding: "review", none: "not found" }[unit?.state] ?? unit?.state;
  const title = [element("bdi", {}, structures[structure]?.name ?? structure + 1), " in ", element("bdi", {}, rows[index].cells[0]), " "];
  byId("case-title").replaceChildren(...title, ...(state ? [decisionTag(state)] : []));
  byId("case-reason").textContent = unit?.reason ?? "";
  const known = (...values) => values.every((value) => value !== null);
  const facts = !unit ? [] : [
    ["Expected Dice", known(unit.expected_dice) && formatNumber(unit.expected_dice)],
    ["At least", known(unit.dice_lower) && formatNumber(unit.dice_lower)],
    ["True Dice", known(unit.dice) && `${unit.failed ? "failed, " : ""}${formatNumber(unit.dice)}`],
    ["Volume", `${formatNumber(unit.volume)} ${rows[index].unit}`],
    ["Its range", known(unit.volume_lower) && `${formatNumber(unit.volume_lower)} to ${formatNumber(unit.volume_upper)}`],
    ["Margins", known(unit.margin_in_mm) && `${formatNumber(unit.margin_in_mm)} inward, ${formatNumber(unit.margin_out_mm)} outward`],
  ];
  const items = facts.filter(([, words]) => words).map(([name, words]) => element("div", {}, element("dt", {}, name), element("dd", {}, words)));
  byId("case-facts").replaceChildren(...items);
}

function showPlanes(picture, structure) {
  const figures = (picture?.planes?.[structure] ?? []).map(({ plane, slice, aspect }) => {
    const title = `${plane ? plane[0].toUpperCase() + plane.slice(1) + " slice" : "Slice"} ${slice + 1}`;
    return element("figure", {}, element("figcaption", {}, title), Object.assign(blankCanvas(aspect), { ariaLabel: title }));
  });
  const lacks = picture?.planes && structure !== null && !figures.length && structures.length > 1;
  const note = element("p", { className: "aside" }, "This file holds three planes only of each case's worst structures.");
  byId("planes").replaceChildren(...(lacks ? [note] : figures));
}

async function drawPlanes(picture, structure) {
  const canvases = [...byId("planes").querySelectorAll("canvas")];
  for (const [at, plane] of (picture.planes?.[structure] ?? []).entries()) {
    const [input, masks] = await Promise.all([plane.input, plane.masks].map(loadImage));
    paint(canvases[at], input);
    drawStructures(canvases[at], maskPlanes(masks, plane.present, null), 1, structure, 1.5);
    const own = maskPlanes(masks, plane.present, structure);
    for (const name of Object.keys(OUTLINES).filter((name) => picture.bits.includes(name) && !viewer.hidden.has(name))) {
      drawOutline(canvases[at], own, 1 << picture.bits.indexOf(name), OUTLINES[name]);
    }
    drawEdges(canvases[at], plane.edges);
  }
}
