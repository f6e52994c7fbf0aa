// panels[intervention][layer][lens] has `dots` of [the model's shift, the lens's], and `metrics` of [name, value, low, high].
const { panels, looks } = DATA;

function draw() {
  const byLayer = Object.entries(panels[$("kind").value]);
  const [layer, lenses] = byLayer[$("layer").value];
  const powers = Object.values(lenses).flatMap(({ dots }) => dots.flat().map(Math.log10));
  const [low, high] = [Math.min(...powers) - 0.1, Math.max(...powers) + 0.1];
  const [[x], [y]] = [linear(low, high, 52, 388), linear(low, high, 284, 22)];
  const ticks = Array.from({ length: 16 }, (_, i) => (high - low < 2.5 ? [1, 2, 5] : [1]).map((times) => times * 10 ** (i - 12)))
    .flat()
    .map(Math.log10)
    .filter((power) => low <= power && power <= high);
  const dots = Object.entries(lenses).flatMap(([name, { dots }]) =>
    dots.map((dot) => {
      const [cx, cy] = [x(Math.log10(dot[0])), y(Math.log10(dot[1]))];
      return svg("circle", { cx, cy, r: 3, opacity: 0.75, style: `fill: ${inTheme(looks[name].color)}` });
    }),
  );
  $("scatter").replaceChildren(
    ...ticks.flatMap((tick) => [
      svg("path", { d: `M52 ${y(tick)}H388M${x(tick)} 22V284`, class: "grid" }),
      label(48, y(tick) + 4, number(10 ** tick), "end"),
      label(x(tick), 298, number(10 ** tick)),
    ]),
    svg("path", { d: "M52 284L388 22", style: "stroke: var(--ink)", "stroke-dasharray": "5 4" }),
    ...dots,
    label(0, 11, "How far the lens moves (KL in nats)", "start"),
    label(220, 315, "How far the model moves (KL in nats)"),
  );
  $("at").textContent = `Layer ${layer}`;
  $("readings").replaceChildren(
    ...Object.entries(lenses).map(([name, { metrics }]) => {
      const swatch = el("i", { className: "swatch", style: `background: ${inTheme(looks[name].color)}` });
      const lines = metrics.flatMap(([metric, ...values]) => {
        const reading = estimate(values, (each) => each.toFixed(2));
        return [el("br"), el("span", { className: "note" }, metric), el("br"), ...reading];
      });
      return el("p", {}, swatch, looks[name].label, ...lines);
    }),
  );
}

offer("kind", Object.keys(panels).map((name) => [name, name]));
$("layer").max = Object.keys(panels[$("kind").value]).length - 1;
$("layer").value = Math.round($("layer").max / 2);
$("layer").disabled = $("layer").max === "0";
$("kind").onchange = $("layer").oninput = draw;
draw();
