// Text from data goes in through textContent alone, so that it stays text.
function appendElement(parent, tag, attributes = {}, text = "") {
  const isSvg = tag === "svg" || parent instanceof SVGElement;
  const child = isSvg
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) child.setAttribute(name, value);
  child.textContent = text;
  return parent.appendChild(child);
}

const formatNumber = (value) => (value === null ? "n/a" : String(Number(value.toPrecision(3))));

const getStroke = (line) => ({
  fill: "none",
  stroke: line.style.colour,
  "stroke-width": line.style.width,
  "stroke-dasharray": line.style.dashes.join(" "),
});

function drawChart(svg, chart, index) {
  const width = svg.parentElement.clientWidth;
  const height = Math.max(260, width * 0.66);
  const [left, right, top, bottom] = [40, width - 18, 28, height - 42];
  const maxError = chart.mean_error * 1.15 || 1;
  const power = 10 ** Math.floor(Math.log10(maxError / 4));
  const step = power * [1, 2, 5, 10].find((size) => maxError / (size * power) <= 6);
  const x = (coverage) => left + coverage * (right - left);
  const y = (error) => bottom - Math.min(1, Math.max(0, error / maxError)) * (bottom - top);
  const toPoints = (errors) => errors.map((error, n) => `${x(chart.coverages[n])},${y(error)}`);

  svg.replaceChildren();
  svg.setAttribute("viewBox", `0 0 ${width} ${height}`);
  for (let error = 0; error <= maxError; error += step) {
    appendElement(svg, "path", { d: `M${left},${y(error)}H${right}`, stroke: "var(--border)" });
    appendElement(svg, "text", { x: left - 7, y: y(error) + 4, "text-anchor": "end" }, formatNumber(error));
  }
  for (const percent of [0, 25, 50, 75, 100]) {
    appendElement(svg, "text", { x: x(percent / 100), y: bottom + 18, "text-anchor": "middle" }, `${percent}%`);
  }
  appendElement(svg, "text", { x: x(0.5), y: height - 4, "text-anchor": "middle" }, "Coverage");
  appendElement(svg, "text", { x: 0, y: 13 }, `MAE, ${chart.unit}`);

  const markerX = x(chart.coverages[index]);
  const rejected = { x: markerX, y: top, width: right - markerX, height: bottom - top };
  appendElement(svg, "rect", { ...rejected, fill: "var(--accent)", opacity: 0.08 });
  appendElement(svg, "path", { d: `M${markerX},${top}V${bottom}`, stroke: "var(--accent)" });
  for (const line of chart.lines) {
    const getBandEdge = (sign) =>
      toPoints(line.curve.map((error, n) => error + sign * line.curve_se[n]));
    const band = [...getBandEdge(1), ...getBandEdge(-1).reverse()].join(" ");
    appendElement(svg, "polygon", { points: band, fill: line.style.colour, opacity: 0.09 });
    appendElement(svg, "polyline", { points: toPoints(line.curve).join(" "), ...getStroke(line) });
    appendElement(svg, "circle", { cx: markerX, cy: y(line.curve[index]), r: 3.5, fill: line.style.colour });
  }
}

for (const explorer of document.querySelectorAll(".explorer")) {
  const findElement = (selector) => explorer.querySelector(selector);
  const chart = JSON.parse(findElement("script").textContent);

  const updateExplorer = () => {
    const budget = Number(findElement("input").value);
    const index = Math.round(chart.coverages.length * (1 - budget / 100)) - 1;
    const planningLine = chart.lines.find((line) => line.name === chart.planning_method);
    findElement(".budget").textContent = `${budget}%`;
    findElement(".readout").textContent =
      `Plans then accept scores up to ${formatNumber(planningLine.thresholds[index])}, and the error ` +
      `falls from ${formatNumber(chart.mean_error)} to ${formatNumber(planningLine.curve[index])} ${chart.unit}.`;
    findElement("tbody").replaceChildren();
    for (const line of [...chart.lines].sort((a, b) => a.curve[index] - b.curve[index])) {
      const row = appendElement(findElement("tbody"), "tr", { class: line === planningLine ? "highlighted" : "" });
      const name = appendElement(row, "td");
      appendElement(appendElement(name, "svg"), "path", { d: "M0,5H26", ...getStroke(line) });
      name.append(line.label);
      appendElement(row, "td", {}, formatNumber(line.curve[index]));
      appendElement(row, "td", {}, line.name === "random" ? "" : formatNumber(line.thresholds[index]));
    }
    drawChart(findElement(".plot svg"), chart, index);
  };
  findElement("input").addEventListener("input", updateExplorer);
  addEventListener("resize", updateExplorer);
  updateExplorer();
}

const dialog = document.querySelector("dialog");
for (const button of document.querySelectorAll(".enlarge")) {
  button.addEventListener("click", () => {
    const image = button.querySelector("img");
    const frame = dialog.querySelector(".scroll");
    dialog.querySelector("span").textContent = image.alt;
    frame.replaceChildren(image.cloneNode());
    dialog.showModal();
    frame.scrollLeft = (frame.scrollWidth - frame.clientWidth) / 2;
  });
}
dialog.addEventListener("click", () => dialog.close());
