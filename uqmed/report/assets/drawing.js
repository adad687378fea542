// Drawing one slice's layers on canvases.

const CANVAS_SIDE = 640;
// The outlines differ in lightness and along blue to yellow, which colour-blind readers see. The fills keep the hues
// of Abboud et al., shifted toward Okabe and Ito's.
const OUTLINES = {
  outer: { label: "Outer mask", colour: "#56d4ff", rim: "#00000090" },
  inner: { label: "Inner mask", colour: "#1f35d6", rim: "#ffffff90" },
  reference: { label: "Reference", colour: "#ffffff", rim: "#00000090" },
  prediction: { label: "Prediction", colour: "#ffc400", rim: "#00000090" },
};
const FILLS = {
  right: { label: "True positive", rgb: [0, 158, 115], opacity: 110 },
  extra: { label: "False positive", rgb: [0, 114, 255], opacity: 235 },
  missed: { label: "False negative", rgb: [230, 80, 0], opacity: 235 },
  confused: { label: "Wrong class", rgb: [240, 228, 66], opacity: 235 },
};

async function loadImage(source) {
  const image = element("img", { src: source });
  await image.decode();
  return image;
}

function pixelsOf(image) {
  const context = element("canvas", { width: image.width, height: image.height }).getContext("2d");
  context.drawImage(image, 0, 0);
  return context.getImageData(0, 0, image.width, image.height);
}

function canvasOf(pixels) {
  const canvas = element("canvas", { width: pixels.width, height: pixels.height });
  canvas.getContext("2d").putImageData(pixels, 0, 0);
  return canvas;
}

function blankCanvas(aspect) {
  const size = { width: CANVAS_SIDE * Math.min(aspect, 1), height: CANVAS_SIDE / Math.max(aspect, 1) };
  return element("canvas", { width: Math.ceil(size.width), height: Math.ceil(size.height), role: "img" });
}

// Enlarged voxels stay square, so that outlines and fills lie on their edges.
function paint(canvas, image, filter = "none") {
  const context = Object.assign(canvas.getContext("2d"), { filter });
  context.imageSmoothingEnabled = image.width > canvas.width / 3;
  context.drawImage(image, 0, 0, canvas.width, canvas.height);
}

function heatMap(image) {
  const pixels = pixelsOf(image);
  for (let at = 0; at < pixels.data.length; at += 4) pixels.data.set(colours[pixels.data[at]], at);
  return canvasOf(pixels);
}

function colourBar() {
  const pixels = new ImageData(colours.length, 1);
  colours.forEach((rgb, level) => pixels.data.set([...rgb, 255], 4 * level));
  return Object.assign(canvasOf(pixels), { className: "scale" });
}

// The masks' image holds a plane for each structure in the slice, and in each pixel a bit for each mask.
function maskPlanes(image, present, structure) {
  const { data, width } = pixelsOf(image);
  const height = image.height / Math.max(present.length, 1);
  const planes = present.map((_, plane) =>
    Uint8Array.from({ length: width * height }, (_, at) => data[4 * (plane * width * height + at)]),
  );
  const isShown = (_, plane) => structure === null || present[plane] === structure;
  return { width, height, planes: planes.filter(isShown), present: present.filter(isShown) };
}

function drawOutline(canvas, { width, height, planes }, bit, style) {
  const path = new Path2D();
  const [across, down] = [canvas.width / width, canvas.height / height];
  const edge = (x0, y0, x1, y1) => {
    path.moveTo(x0 * across, y0 * down);
    path.lineTo(x1 * across, y1 * down);
  };
  for (const plane of planes) {
    for (let y = 0, at = 0; y < height; y++) {
      for (let x = 0; x < width; x++, at++) {
        if (x > 0 && (plane[at] ^ plane[at - 1]) & bit) edge(x, y, x, y + 1);
        if (y > 0 && (plane[at] ^ plane[at - width]) & bit) edge(x, y, x + 1, y);
      }
    }
  }
  const context = canvas.getContext("2d");
  const lineWidth = style.width ?? 3.5;
  // A rim keeps the line visible on pale skin and on bright tissue.
  if (style.rim) Object.assign(context, { lineCap: "square", strokeStyle: style.rim, lineWidth: lineWidth + 2.5 }).stroke(path);
  Object.assign(context, { lineCap: "square", strokeStyle: style.dash ? stripes(context, style) : style.colour, lineWidth }).stroke(path);
}

// An outline is made of single edges, on each of which a dash would start anew. Diagonal stripes break it evenly.
function stripes(context, { colour, dash }) {
  const tile = element("canvas", { width: 2 * dash, height: 1 });
  Object.assign(tile.getContext("2d"), { fillStyle: colour }).fillRect(0, 0, dash, 1);
  const pattern = context.createPattern(tile, "repeat");
  pattern.setTransform(new DOMMatrix().rotate(45));
  return pattern;
}

// One of several structures keeps its colour, so its bounds differ by their dashes.
function outlineStyle(name, structure) {
  if (structures.length < 2 || name === "reference") return OUTLINES[name];
  const own = { outer: { dash: 7, line: "dashed", width: 2.5 }, inner: { dash: 3, line: "dotted", width: 2.5 } }[name];
  return { ...OUTLINES[name], colour: structures[structure].colour, rim: "#00000090", width: 4.5, ...own };
}

// Each structure is tinted in its own colour. Lines would be mistaken for those of a structure that is singled out.
function drawStructures(canvas, { width, height, planes, present }, bit, except = null) {
  const context = canvas.getContext("2d");
  const [across, down] = [canvas.width / width, canvas.height / height];
  planes.forEach((plane, at) => {
    if (present[at] === except) return;
    const [colour, area] = [structures[present[at]]?.colour ?? OUTLINES.prediction.colour, new Path2D()];
    plane.forEach((flags, pixel) => flags & bit && area.rect((pixel % width) * across, Math.floor(pixel / width) * down, across, down));
    Object.assign(context, { fillStyle: `${colour}48` }).fill(area);
    if (except === null) drawOutline(canvas, { width, height, planes: [plane] }, bit, { colour, width: 4 });
  });
}

// Four strokes that point at a place and leave it free.
function drawMark(canvas, [down, across]) {
  const [x, y, path] = [across * canvas.width, down * canvas.height, new Path2D()];
  for (const [dx, dy] of [[1, 1], [1, -1], [-1, 1], [-1, -1]]) {
    path.moveTo(x + 20 * dx, y + 20 * dy);
    path.lineTo(x + 34 * dx, y + 34 * dy);
  }
  const context = canvas.getContext("2d");
  Object.assign(context, { lineCap: "round", strokeStyle: "black", lineWidth: 7 }).stroke(path);
  Object.assign(context, { strokeStyle: "#ff3b3b", lineWidth: 4 }).stroke(path);
}

function errorMap({ width, height, planes }, predicted, reference, unknown) {
  const pixels = new ImageData(width, height);
  for (let at = 0; at < width * height; at++) {
    const has = (flags) => planes.some((plane) => (plane[at] & (predicted | reference | unknown)) === flags);
    const [extra, missed] = [has(predicted), has(reference)];
    let fill = has(predicted | reference) ? FILLS.right : null;
    if (extra || missed) fill = extra && missed ? FILLS.confused : extra ? FILLS.extra : FILLS.missed;
    if (fill) pixels.data.set([...fill.rgb, fill.opacity], 4 * at);
  }
  return canvasOf(pixels);
}

function drawFrame(canvas, [top, left, height, width]) {
  const context = Object.assign(canvas.getContext("2d"), { strokeStyle: "#ffc400", lineWidth: 4 });
  context.strokeRect(left * canvas.width, top * canvas.height, width * canvas.width, height * canvas.height);
}

// The letters of the top, right, bottom and left edges.
function drawEdges(canvas, edges) {
  const { width, height } = canvas;
  const places = [[width / 2, 24], [width - 20, height / 2], [width / 2, height - 20], [20, height / 2]];
  const context = Object.assign(canvas.getContext("2d"), {
    font: "bold 30px sans-serif", textAlign: "center", textBaseline: "middle",
    fillStyle: "white", strokeStyle: "black", lineWidth: 5, lineJoin: "round",
  });
  [...edges].forEach((letter, side) => {
    context.strokeText(letter, ...places[side]);
    context.fillText(letter, ...places[side]);
  });
}
