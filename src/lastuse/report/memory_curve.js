/**
 * Draws bytes against program order, with the same margins as `MemoryMap`, so that their times line up.
 *
 * `levels` has the bytes at each time. `other` is a second program's, stretched to the same width.
 * `onPoint` is called with the time under the pointer, or null, and `onSelect` with one that is chosen.
 */
class MemoryCurve {
  constructor(container, levels, other, { onPoint, onSelect }) {
    Object.assign(this, { levels, other, comparing: true, moment: 0 });
    const canvas = (this.canvas = container.appendChild(document.createElement("canvas")));
    canvas.style.cssText = "display: block; width: 100%; height: 100%; cursor: crosshair";
    canvas.tabIndex = 0;
    canvas.setAttribute("role", "img");
    canvas.setAttribute("aria-label", "Bytes alive over program order");
    canvas.addEventListener("pointermove", (event) => onPoint(this.timeAt(event.offsetX)));
    canvas.addEventListener("pointerleave", () => onPoint(null));
    canvas.addEventListener("click", (event) => onSelect(this.timeAt(event.offsetX)));
    canvas.addEventListener("keydown", (event) => {
      const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
      if (step) onSelect(Math.min(Math.max(this.moment + step, 0), levels.length - 1));
    });
    new ResizeObserver(() => this.draw()).observe(container);
    matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => this.draw());
  }

  /** The index of the highest of `levels` from `start` to before `end`, the first of equals. */
  static highest(levels, start = 0, end = levels.length) {
    let best = start;
    for (let time = start; time < end; time++) if (levels[time] > levels[best]) best = time;
    return best;
  }

  get plot() {
    const { left, right } = MemoryMap.MARGIN;
    return { left, width: Math.max(this.canvas.clientWidth - left - right, 1), top: 8, bottom: this.canvas.clientHeight - 8 };
  }

  /** Where many times share a column of pixels, the one with the most bytes stands for them. */
  timeIn(levels, column, width) {
    const at = (edge) => Math.floor((edge * levels.length) / width);
    return MemoryCurve.highest(levels, at(column), at(column + 1));
  }

  timeAt(x) {
    const { left, width } = this.plot;
    return this.timeIn(this.levels, Math.min(Math.max(Math.floor(x - left), 0), width - 1), width);
  }

  draw() {
    const { canvas, levels } = this;
    const { left, width, top, bottom } = this.plot;
    [canvas.width, canvas.height] = [canvas.clientWidth * devicePixelRatio, canvas.clientHeight * devicePixelRatio];
    const [context, style] = [canvas.getContext("2d"), getComputedStyle(canvas)];
    context.scale(devicePixelRatio, devicePixelRatio);
    const series = [["--planned", levels, 1]];
    if (this.comparing && this.other.length) series.unshift(["--eager", this.other, 0.45]);
    const peaks = series.map(([, values]) => values[MemoryCurve.highest(values)]);
    const y = (bytes) => bottom - (Math.max(bytes, 0) / Math.max(...peaks, 1)) * (bottom - top);
    for (const [colour, values, alpha] of series) {
      Object.assign(context, { fillStyle: style.getPropertyValue(colour), globalAlpha: alpha });
      for (let column = 0; column < width; column++) {
        const edge = y(values[this.timeIn(values, column, width)]);
        context.fillRect(left + column, edge, 1, bottom - edge);
      }
    }
    Object.assign(context, { fillStyle: style.color, globalAlpha: 1, font: "12px system-ui, sans-serif" });
    Object.assign(context, { textAlign: "right", textBaseline: "middle" });
    context.fillRect(left - 1, top, 1, bottom - top);
    context.fillRect(left - 1, bottom, width + 1, 1);
    context.fillRect(left + ((this.moment + 0.5) / levels.length) * width, top, 1, bottom - top);
    const labelled = [];
    for (const bytes of [...peaks.reverse(), 0]) {
      if (labelled.some((other) => Math.abs(other - y(bytes)) < 13)) continue;
      labelled.push(y(bytes));
      context.fillRect(left - 5, y(bytes), 4, 1);
      context.fillText(MemoryMap.formatBytes(Math.max(bytes, 0), 1), left - 8, y(bytes));
    }
  }
}
