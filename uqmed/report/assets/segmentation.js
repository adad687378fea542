// A segmentation's slices: all structures in their colours, or one with its bounds.

const bitOf = (picture, name) => (picture.bits.includes(name) ? 1 << picture.bits.indexOf(name) : 0);
const outlinesOf = (picture) => Object.keys(OUTLINES).filter((name) => picture.bits.includes(name));

// Where none of the slices holds the chosen structure, they show all the others.
function singledOut(picture) {
  const isSeen = picture.structures < 2 || picture.slices.some((_, slice) => picture.present[slice].includes(viewer.structure));
  return isSeen ? viewer.structure : null;
}

function outlineSwitch(name) {
  const box = element("input", { type: "checkbox", checked: !viewer.hidden.has(name) });
  box.onchange = () => {
    viewer.hidden[box.checked ? "delete" : "add"](name);
    drawSlice();
  };
  const { colour, line = "solid", label } = outlineStyle(name, viewer.structure);
  const sample = element("i", { className: "line" }, element("b"));
  sample.firstChild.style.borderTop = `3px ${line} ${colour}`;
  return element("label", {}, box, sample, label);
}

function drawOutlines(canvas, picture, planes) {
  for (const name of outlinesOf(picture).filter((name) => !viewer.hidden.has(name))) {
    drawOutline(canvas, planes, bitOf(picture, name), outlineStyle(name, viewer.structure));
  }
}

function categoricalPanels(picture) {
  const legend = (entries) => [element("div", { className: "legend" }, ...entries)];
  const isOne = singledOut(picture) !== null;
  const masks = (images, slice) => maskPlanes(images.masks, picture.present[slice], singledOut(picture));
  const given = outlinesOf(picture);
  const coloured = (name) => ({
    title: OUTLINES[name].label,
    draw(canvas, images, slice) {
      paint(canvas, images.close_up ?? images.input);
      drawStructures(canvas, masks(images, slice), bitOf(picture, name));
    },
  });
  const outlines = () => ({
    title: "Outlines",
    below: planesOf(picture) ? [] : legend(given.map(outlineSwitch).reverse()),
    draw(canvas, images, slice) {
      paint(canvas, images.close_up ?? images.input);
      drawOutlines(canvas, picture, masks(images, slice));
    },
  });
  const fills = Object.values(FILLS).filter((fill) => fill !== FILLS.confused || !isOne);
  const errors = {
    title: "Errors",
    below: legend(fills.map((fill) => element("span", {}, swatch(`rgb(${fill.rgb})`), fill.label))),
    draw(canvas, images, slice) {
      paint(canvas, images.close_up ?? images.input, "grayscale(1)");
      paint(canvas, errorMap(masks(images, slice), ...["prediction", "reference", "unknown"].map((name) => bitOf(picture, name))));
    },
  };
  const entropy = () => ({
    title: isOne && picture.structures > 1 ? "Uncertainty of all structures" : "Uncertainty (entropy)",
    below: scaleLegend(formatNumber(picture.top), "nats"),
    draw: (canvas, images) => paint(canvas, heatMap(images.uncertainty)),
  });
  const close = isOne ? [outlines()] : ["prediction", "reference"].filter((name) => given.includes(name)).map(coloured);
  if (given.includes("reference")) close.push(errors);
  if (picture.layers.uncertainty) close.push(entropy());
  const panels = close.map((panel) => ({ ...panel, aspect: picture.close_up?.aspect, hasEdges: picture.blank }));
  return picture.blank ? panels : [inputPanel(picture), ...panels];
}

// Of the slices that show a structure, the nearest to its three planes.
function firstSlice(picture, structure) {
  const showing = [...picture.slices.keys()].filter((slice) => picture.present?.[slice].includes(structure));
  if (!showing.length) return picture.start;
  const wanted = planesOf(picture)?.views.find(({ plane }) => plane && plane === picture.plane)?.slice ?? picture.slices[picture.start];
  const distance = (slice) => Math.abs(picture.slices[slice] - wanted);
  return showing.reduce((best, slice) => (distance(slice) < distance(best) ? slice : best));
}

function structureLinks(present) {
  return present.filter((at) => structures.length > 1 && structures[at]).map((at) => {
    const link = element("a", { href: "#viewer" }, swatch(structures[at].colour), element("bdi", {}, structures[at].name));
    Object.assign(link.dataset, { case: viewer.index, structure: at });
    return link;
  });
}

function showNames(picture, slice) {
  if (!picture || structures.length < 2) return byId("names").replaceChildren();
  const [present, chosen] = [picture.present[slice], viewer.structure];
  const note = (words) => element("strong", {}, element("bdi", {}, structures[chosen].name), words);
  if (singledOut(picture) !== null) byId("names").replaceChildren(present.includes(chosen) ? "" : note(" is not in this slice."));
  else byId("names").replaceChildren(...(chosen === null ? [] : [note(" is in none of these slices.")]), ...structureLinks(present));
}
