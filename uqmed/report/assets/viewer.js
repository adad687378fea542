// One case at a time. A panel has a title, an aspect, what stands below it, and a function that draws a slice;
// without that, it has no canvas.

const viewer = { index: null, structure: null, panels: [], hidden: new Set(), drawing: 0 };

function scaleLegend(top, unit) {
  const ticks = ["0", unit, top].map((words) => element("span", {}, words));
  return [colourBar(), element("div", { className: "ticks" }, ...ticks)];
}

function swatch(colour) {
  const made = element("i");
  made.style.background = colour;
  return made;
}

function inputPanel(picture) {
  const draw = (canvas, images) => {
    paint(canvas, images.input);
    if (picture.close_up) drawFrame(canvas, picture.close_up.place);
  };
  return { title: "Input", draw, hasEdges: true };
}

function continuousPanels(picture) {
  const grey = (layer, title) => ({ layer, title, draw: (canvas, images) => paint(canvas, images[layer]) });
  const heat = (layer, title) => ({
    layer,
    title,
    below: scaleLegend(`≥ ${formatNumber(picture.top)}`, ""),
    draw: (canvas, images) => paint(canvas, heatMap(images[layer])),
  });
  const panels = [
    grey("prediction", "Prediction"),
    grey("reference", "Reference"),
    heat("error", "Absolute error"),
    heat("uncertainty", "Uncertainty (std. deviation)"),
  ];
  return [inputPanel(picture), ...panels.filter(({ layer }) => layer in picture.layers)];
}

function classPanels(picture) {
  const lines = picture.classes.map(({ name, probability, marks }) => {
    const tags = marks.map((mark) => element("span", { className: `tag ${mark.replace(" ", "-")}` }, mark));
    return element(
      "tr",
      {},
      element("th", { scope: "row" }, element("bdi", {}, name)),
      element("td", {}, element("meter", { value: probability, ariaLabel: name })),
      element("td", { className: "number" }, `${(100 * probability).toFixed(1)}%`),
      element("td", {}, ...tags),
    );
  });
  const list = element("table", { className: "compact" }, element("tbody", {}, ...lines));
  return [inputPanel(picture), { title: "Probabilities", below: [list] }];
}

const PANELS = { continuous: continuousPanels, categorical: categoricalPanels, classes: classPanels };

function notesOn(row, picture) {
  if (!picture) return row.decision === "error" ? [] : ["This file holds no pictures of this case."];
  const { plane, slices, depth, layers } = picture;
  const opening = layers.uncertainty && !picture.planes ? "; it opens at an uncertain one" : "";
  return [
    plane && `${picture.planes ? "The slider's" : "The"} slices are ${plane}, in radiological convention.`,
    slices.length < depth && `Of ${depth} slices, this file holds ${slices.length}${opening}.`,
    picture.close_up && !picture.blank && "The frame on the input marks the close-up.",
    layers.error && "Error and uncertainty share one colour scale.",
    picture.kind === "continuous" && "The scale is in the prediction's units, and differs between cases.",
    ...picture.notes,
    picture.bits?.includes("unknown") && "What nobody annotated is left out of the errors.",
    picture.kind !== "classes" && "These are previews: measure on the written maps.",
  ].filter(Boolean);
}

function showCase(index, structure = null) {
  const [row, picture] = [rows[index], pictures[index]];
  viewer.index = index;
  byId("case-title").replaceChildren(element("bdi", {}, row.cells[0]), " ", decisionTag(row.decision));
  byId("case-reason").textContent = row.reason;
  byId("case-notes").textContent = notesOn(row, picture).join(" ");
  const pairs = columns.flatMap(({ title, kind }, at) =>
    at === 0 || kind === "decision" || row.cells[at] === null ? [] : [[title, ...cellContent(row, at)]],
  );
  byId("case-facts").replaceChildren(...facts(pairs));

  const names = Array.from({ length: picture?.structures ?? structures.length }, (_, at) => structures[at]?.name ?? at + 1);
  byId("structure").replaceChildren(new Option("all", "all"), ...names.map((name, at) => new Option(name, at)));
  byId("structure").value = structure ?? "all";
  byId("structure-control").hidden = names.length < 2;
  viewer.structure = names.length === 1 ? 0 : structure;
  if (structure !== null) describeStructure(index, structure);
  else if (names.length === 1 && unitOf(index, 0)) {
    const more = structureFacts(unitOf(index, 0), row.unit).filter(([name]) => ["Lower bound", "Margins"].includes(name));
    byId("case-facts").append(...facts(more));
  }
  showPlanes(picture);
  showLesions(index, viewer.structure);
  byId("enlarge-control").hidden = !picture;
  byId("slice-control").hidden = !picture || picture.depth === 1;
  if (picture) Object.assign(byId("slice"), { max: picture.slices.length - 1, value: firstSlice(picture, viewer.structure) });

  viewer.panels = picture ? PANELS[picture.kind](picture) : [];
  const figures = viewer.panels.map((panel) => {
    const caption = element("figcaption", {}, panel.title);
    if (!panel.draw) return element("figure", { className: "list" }, caption, ...panel.below);
    panel.canvas = Object.assign(blankCanvas(panel.aspect ?? picture.aspect), { ariaLabel: panel.title });
    return element("figure", {}, caption, panel.canvas, ...(panel.below ?? []));
  });
  byId("panels").replaceChildren(...figures);
  drawSlice();
}

async function drawSlice() {
  const [picture, slice, turn] = [pictures[viewer.index], byId("slice").valueAsNumber, ++viewer.drawing];
  byId("panels").ariaBusy = String(Boolean(picture));
  showNames(picture, slice);
  if (!picture) return;
  const name = `${picture.slices[slice] + 1} of ${picture.depth}`;
  byId("slice-name").value = byId("slice").ariaValueText = name;
  const loading = Object.entries(picture.layers).map(async ([layer, each]) => [layer, await loadImage(each[slice])]);
  const images = Object.fromEntries(await Promise.all(loading));
  // The reader may have moved on while the images were decoded.
  if (turn !== viewer.drawing) return;
  for (const { draw, canvas, hasEdges } of viewer.panels) {
    draw?.(canvas, images, slice);
    if (hasEdges) drawEdges(canvas, picture.edges);
  }
  await drawPlanes(picture, turn);
  if (turn === viewer.drawing) byId("panels").ariaBusy = "false";
}
