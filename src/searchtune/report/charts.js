// Renders every figure as SVG at its current width.

const FORMATS = {
  number: (value) => {
    const size = Math.abs(value);
    if (size && size < 0.001) return value.toExponential(1).replace(".0", "");
    return value.toLocaleString("en", size >= 1000 ? { maximumFractionDigits: 0 } : { maximumSignificantDigits: 3 });
  },
  integer: (value) => Math.round(value).toLocaleString("en"),
  percent: (value) => `${+(100 * value).toFixed(1)}%`,
  cents: (value) => `${+(100 * value).toPrecision(3)}¢`,
};
const COLOR_COUNT = 8;

const hideTooltip = () => document.querySelector(".plot.active")?.classList.remove("active");

// A linear scale from data to pixels. Its domain is extended to round numbers unless `isTight`.
function createScale(values, from, to, { isInteger = false, isTight = false } = {}) {
  let low = values.reduce((a, b) => Math.min(a, b));
  let high = values.reduce((a, b) => Math.max(a, b));
  if (low === high) high = low + 1;
  const roughStep = (high - low) / (isTight ? 6 : 4);
  const power = 10 ** Math.floor(Math.log10(roughStep));
  const tickStep = Math.max(
    isInteger ? 1 : 0,
    power * [1, 2, 5, 10].find((multiple) => multiple * power >= roughStep * 0.8),
  );
  if (!isTight)
    [low, high] = [Math.floor(low / tickStep + 1e-9) * tickStep, Math.ceil(high / tickStep - 1e-9) * tickStep];
  const ticks = [];
  for (let n = Math.ceil(low / tickStep - 1e-9); n * tickStep <= high + tickStep * 1e-9; n++)
    ticks.push(n * tickStep || 0);
  return { ticks, toPixel: (value) => from + ((value - low) / (high - low)) * (to - from) };
}

function renderChart(figure, chart) {
  const plot = figure.querySelector(".plot");
  const [width, height] = [plot.clientWidth, plot.clientHeight];
  const [left, right, top, bottom] = [46, width - 14, 8, height - 34];
  const allPoints = chart.series.flatMap((series) => [...series.points, ...series.raw]);
  const isInteger = chart.x_format === "integer";
  const x = createScale([...(isInteger ? [] : [0]), ...allPoints.map((point) => point[0])], left, right, {
    isInteger,
    isTight: isInteger,
  });
  const y = createScale([0, ...allPoints.flatMap((point) => point.slice(1, 4))], bottom, top);
  const [formatX, formatY] = [FORMATS[chart.x_format], FORMATS[chart.y_format]];
  const buildPath = (points) => points.map(([a, b], n) => `${n ? "L" : "M"}${x.toPixel(a)} ${y.toPixel(b)}`).join("");

  // Offset the series by a few pixels on a budget axis, so that equal scores do not overlap.
  const seriesOffset = chart.x_title === "budget" ? Math.min(4, 20 / chart.series.length) : 0;
  const getTransform = (series) =>
    `translate(${seriesOffset * (chart.series.indexOf(series) - (chart.series.length - 1) / 2)})`;
  const lines = chart.series.map((series) =>
    createSvg(
      "g",
      { class: `color-${series.color % COLOR_COUNT}`, transform: getTransform(series) },
      createSvg("path", { class: "raw", d: buildPath(series.raw) }),
      createSvg("path", { class: series.dashed ? "line dashed" : "line", d: buildPath(series.points) }),
      series.points
        .filter((point) => point.length > 2)
        .map(([a, , low, high]) =>
          createSvg("path", {
            class: "interval",
            d: buildPath([
              [a, low],
              [a, high],
            ]),
          }),
        ),
      series.raw.length || series.points.length > 40
        ? []
        : series.points.map(([a, b]) => createSvg("circle", { cx: x.toPixel(a), cy: y.toPixel(b), r: 3 })),
    ),
  );
  const marker = createSvg("circle", { class: "marker", r: 5 });
  const image = createSvg(
    "svg",
    { width, height, role: "img", "aria-label": `${chart.title}, by ${chart.x_title}` },
    y.ticks.map((tick) => [
      createSvg("path", { class: "grid", d: `M${left} ${y.toPixel(tick)}H${right}` }),
      createSvg("text", { x: left - 6, y: y.toPixel(tick) + 4, "text-anchor": "end" }, formatY(tick)),
    ]),
    x.ticks.map((tick) =>
      createSvg("text", { x: x.toPixel(tick), y: bottom + 15, "text-anchor": "middle" }, formatX(tick)),
    ),
    createSvg("text", { x: (left + right) / 2, y: height - 3, "text-anchor": "middle" }, chart.x_title),
    lines,
    marker,
  );
  const tooltip = createHtml("div", { class: "tooltip" });
  plot.classList.remove("active");
  plot.replaceChildren(image, tooltip);

  const hoverPoints = chart.series.flatMap((series) =>
    (series.raw.length ? series.raw : series.points).map((point) => ({ series, point })),
  );
  image.onpointermove = image.onpointerdown = (event) => {
    const box = image.getBoundingClientRect();
    const getDistance = ({ point }) =>
      Math.hypot(x.toPixel(point[0]) - event.clientX + box.x, (y.toPixel(point[1]) - event.clientY + box.y) / 3);
    const { series, point } = hoverPoints.reduce((a, b) => (getDistance(a) <= getDistance(b) ? a : b));
    const [a, b, low, high, budget] = point;
    const interval = low === undefined ? "" : ` (${formatY(low)} to ${formatY(high)})`;
    const position = isInteger ? `${chart.x_title} ${a}` : `${formatX(a)}, budget ${budget}`;
    tooltip.textContent = `${series.name && `${series.name}: `}${formatY(b)}${interval} at ${position}`;
    setAttributes(marker, { cx: x.toPixel(a), cy: y.toPixel(b), transform: getTransform(series) });
    hideTooltip();
    plot.classList.add("active");
  };
  // A touch pointer leaves as soon as it is lifted, so its tooltip stays until the next tap or scroll gesture.
  image.onpointerleave = (event) => event.pointerType === "mouse" && hideTooltip();
  image.onpointercancel = hideTooltip;
}

document.addEventListener("pointerdown", hideTooltip, { capture: true });

for (const figure of document.querySelectorAll("figure[data-chart]")) {
  const chart = JSON.parse(figure.dataset.chart);
  const plot = figure.querySelector(".plot");
  // A figure inside a closed <details> has zero width until it is opened.
  new ResizeObserver(() => plot.clientWidth && renderChart(figure, chart)).observe(plot);
}
