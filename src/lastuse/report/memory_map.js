"use strict";

/**
 * Draws buffers as rectangles on a canvas, address against time, with hover, zoom and search.
 *
 * `container` is an element with a height. `buffers` holds arrays of one length: `label`, `lower`, `upper`,
 * `offset` and `size`. A number too large to be exact may be given as text. Labels are never read as HTML.
 *
 * Options:
 *   lines      [{label, bytes}]: levels to mark
 *   timeLabel  what the horizontal axis counts
 *   colour     index => a CSS colour; by default buffers of one size look alike
 *   describe   index => the lines of its tooltip
 *   onSelect   (index or -1, time) => called on a click
 */
class MemoryMap {
  static MARGIN = { left: 84, right: 16, top: 10, bottom: 40 };
  static PALETTE = ["#6ea3d6", "#f0a35e", "#7fbf7b", "#e58585", "#b394d1", "#6cc3c0", "#d9c25f", "#c49c84"];

  static formatBytes(count, digits = 2) {
    const power = Math.min(Math.floor(Math.log2(Math.max(count, 1)) / 10), 4);
    return `${+(count / 1024 ** power).toFixed(digits)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
  }

  constructor(container, buffers, options = {}) {
    this.buffers = buffers;
    this.options = { lines: [], timeLabel: "time", describe: (index) => this.#describe(index), ...options };
    [this.lower, this.upper, this.bottom] = [buffers.lower, buffers.upper, buffers.offset].map((column) =>
      Float64Array.from(column, Number),
    );
    this.top = this.bottom.map((offset, index) => offset + Number(buffers.size[index]));
    this.byColour = this.#groupByColour();
    this.alive = this.#bytesAlive();
    this.whole = this.#extent();
    this.view = { ...this.whole };
    this.matches = null;
    this.pointed = -1;
    this.#build(container);
    this.#listen();
  }

  /** Dim all but the buffers whose label contains `text`, and return their indices, exact matches first. */
  search(text) {
    const wanted = text.trim().toLowerCase();
    const [exact, partial] = [[], []];
    this.buffers.label.forEach((label, index) => {
      const lowered = label.toLowerCase();
      if (wanted && lowered.includes(wanted)) (lowered === wanted ? exact : partial).push(index);
    });
    const found = exact.concat(partial);
    this.highlight(wanted ? found : null);
    return found;
  }

  /** Dim all but `indices`, or nothing if that is null. */
  highlight(indices) {
    this.matches = indices && new Set(indices);
    this.#redraw();
  }

  zoomTo(index) {
    const [length, size] = [this.upper[index] - this.lower[index], this.top[index] - this.bottom[index]];
    this.#show({
      start: this.lower[index] - 2 * length,
      length: 5 * length,
      floor: this.bottom[index] - 2 * size,
      span: 5 * size,
    });
    this.#point(index, this.#x(this.lower[index] + length / 2), this.#y(this.bottom[index]));
  }

  showAll() {
    this.#show(this.whole);
  }

  // The data

  #describe(index) {
    const { label, lower, upper, offset, size } = this.buffers;
    const grouped = (number) => BigInt(number).toLocaleString("en");
    return [
      label[index],
      `size ${grouped(size[index])} bytes (${MemoryMap.formatBytes(Number(size[index]))})`,
      `offset ${grouped(offset[index])}`,
      `alive in [${lower[index]}, ${upper[index]})`,
    ];
  }

  #groupByColour() {
    const [groups, sizes] = [new Map(), new Map()];
    const bySize = (index) => {
      const size = this.buffers.size[index];
      if (!sizes.has(size)) sizes.set(size, MemoryMap.PALETTE[sizes.size % MemoryMap.PALETTE.length]);
      return sizes.get(size);
    };
    for (const index of this.lower.keys()) {
      const colour = (this.options.colour ?? bySize)(index);
      if (!groups.has(colour)) groups.set(colour, []);
      groups.get(colour).push(index);
    }
    return groups;
  }

  /** [time, the bytes alive from then on], in order of time. */
  #bytesAlive() {
    const changes = new Map();
    const add = (time, bytes) => changes.set(time, (changes.get(time) ?? 0) + bytes);
    for (const index of this.lower.keys()) {
      add(this.lower[index], this.top[index] - this.bottom[index]);
      add(this.upper[index], this.bottom[index] - this.top[index]);
    }
    let total = 0;
    return [...changes].sort((one, other) => one[0] - other[0]).map(([time, bytes]) => [time, (total += bytes)]);
  }

  #extent() {
    const [start, end] = [this.alive[0]?.[0] ?? 0, this.alive.at(-1)?.[0] ?? 1];
    const used = this.top.reduce((most, top) => Math.max(most, top), 1);
    const nearLines = this.options.lines.map((line) => line.bytes).filter((bytes) => bytes <= 2 * used);
    return { start, length: Math.max(end - start, 1), floor: 0, span: 1.05 * Math.max(used, ...nearLines) };
  }

  // The view: times from `start` for `length`, addresses from `floor` for `span`

  #x(time) {
    return this.plot.left + ((time - this.view.start) / this.view.length) * this.plot.width;
  }

  #y(address) {
    return this.plot.bottom - ((address - this.view.floor) / this.view.span) * this.plot.height;
  }

  #timeAt(x) {
    return this.view.start + ((x - this.plot.left) / this.plot.width) * this.view.length;
  }

  #addressAt(y) {
    return this.view.floor + ((this.plot.bottom - y) / this.plot.height) * this.view.span;
  }

  #show(view) {
    const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
    const length = clamp(view.length, 1, this.whole.length);
    const span = clamp(view.span, 1, this.whole.span);
    const start = clamp(view.start, this.whole.start, this.whole.start + this.whole.length - length);
    this.view = { start, length, floor: clamp(view.floor, 0, this.whole.span - span), span };
    this.#point(-1);
    this.#redraw();
  }

  #zoom(x, y, timeFactor, addressFactor) {
    const [time, address] = [this.#timeAt(x), this.#addressAt(y)];
    const { start, length, floor, span } = this.view;
    timeFactor = Math.max(timeFactor, 1 / length);
    addressFactor = Math.max(addressFactor, 1 / span);
    this.#show({
      start: time - (time - start) * timeFactor,
      length: length * timeFactor,
      floor: address - (address - floor) * addressFactor,
      span: span * addressFactor,
    });
  }

  #pan(right, up) {
    const { start, length, floor, span } = this.view;
    this.#show({ start: start + right * length, length, floor: floor + up * span, span });
  }

  /** The buffer under a point, or else the nearest within two pixels, or else -1. */
  #bufferAt(x, y) {
    let [nearest, least] = [-1, 2];
    if (x < this.plot.left || y > this.plot.bottom) return nearest;
    for (let index = 0; index < this.lower.length && least > 0; index++) {
      const sideways = Math.max(this.#x(this.lower[index]) - x, x - this.#x(this.upper[index]), 0);
      const distance = Math.max(this.#y(this.top[index]) - y, y - this.#y(this.bottom[index]), sideways);
      if (distance < least) [nearest, least] = [index, distance];
    }
    return nearest;
  }

  // The elements and their events

  #build(container) {
    const add = (tag, style) => {
      const child = container.appendChild(document.createElement(tag));
      child.style.cssText = `position: absolute; box-sizing: border-box; ${style}`;
      return child;
    };
    container.style.position = "relative";
    container.style.overflow = "hidden";
    this.canvas = add("canvas", "width: 100%; height: 100%; cursor: crosshair; touch-action: none");
    this.canvas.tabIndex = 0;
    this.canvas.setAttribute("role", "img");
    this.canvas.setAttribute("aria-label", `${this.lower.length} buffers, address against time`);
    this.outline = add("div", "pointer-events: none; outline: 2px solid CanvasText");
    this.tooltip = add(
      "div",
      `pointer-events: none; width: max-content; max-width: min(36em, 100%); padding: 6px 9px;
       white-space: pre-wrap; overflow-wrap: anywhere; background: Canvas; border: 1px solid GrayText`,
    );
    this.tooltip.setAttribute("role", "tooltip");
    this.#resize();
    new ResizeObserver(() => this.#resize()).observe(container);
    matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => this.#redraw());
  }

  #resize() {
    const { clientWidth, clientHeight } = this.canvas;
    const { left, right, top, bottom } = MemoryMap.MARGIN;
    const [width, height] = [Math.max(clientWidth - left - right, 1), Math.max(clientHeight - top - bottom, 1)];
    this.plot = { left, top, width, height, right: left + width, bottom: top + height };
    this.#show(this.view);
  }

  #listen() {
    const on = (name, handle) => this.canvas.addEventListener(name, handle, { passive: false });
    let drag = null;
    on("pointerdown", (event) => {
      if (event.button !== 0) return;
      drag = { x: event.offsetX, y: event.offsetY, distance: 0 };
      this.canvas.setPointerCapture(event.pointerId);
    });
    on("pointermove", ({ offsetX: x, offsetY: y }) => {
      if (!drag) return this.#point(this.#bufferAt(x, y), x, y);
      this.#pan((drag.x - x) / this.plot.width, (y - drag.y) / this.plot.height);
      drag = { x, y, distance: drag.distance + Math.hypot(x - drag.x, y - drag.y) };
    });
    on("pointerup", ({ offsetX: x, offsetY: y }) => {
      if (drag?.distance < 4) {
        this.#point(this.#bufferAt(x, y), x, y);
        this.options.onSelect?.(this.pointed, this.#timeAt(x));
      }
    });
    on("lostpointercapture", () => (drag = null));
    on("pointerleave", (event) => event.pointerType === "touch" || this.#point(-1));
    on("dblclick", () => this.showAll());
    on("keydown", (event) => this.#press(event));
    on("wheel", (event) => {
      event.preventDefault();
      const pixels = (event.deltaY || event.deltaX) * (event.deltaMode ? 30 : 1);
      const factor = Math.exp(pixels / 400);
      this.#zoom(event.offsetX, event.offsetY, event.altKey ? 1 : factor, event.shiftKey ? 1 : factor);
    });
  }

  #press(event) {
    const { left, top, width, height } = this.plot;
    const zoom = (factor) => () => this.#zoom(left + width / 2, top + height / 2, factor, factor);
    const action = {
      "+": zoom(0.7),
      "=": zoom(0.7),
      "-": zoom(1 / 0.7),
      0: () => this.showAll(),
      ArrowLeft: () => this.#pan(-0.15, 0),
      ArrowRight: () => this.#pan(0.15, 0),
      ArrowUp: () => this.#pan(0, 0.15),
      ArrowDown: () => this.#pan(0, -0.15),
    }[event.key];
    if (!action || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    action();
  }

  /** Outline a buffer and describe it beside the point (x, y), or hide both if `index` is -1. */
  #point(index, x, y) {
    this.pointed = index;
    const box = index < 0 ? null : this.#box(index, 1);
    this.tooltip.hidden = this.outline.hidden = !box;
    if (!box) return;
    const [left, top, width, height] = box.map((pixels) => `${pixels}px`);
    Object.assign(this.outline.style, { left, top, width, height });
    this.tooltip.textContent = this.options.describe(index).join("\n");
    const beside = (at, size, room) => `${Math.max(at + 14 + size > room ? at - 14 - size : at + 14, 0)}px`;
    this.tooltip.style.left = beside(x, this.tooltip.offsetWidth, this.canvas.clientWidth);
    this.tooltip.style.top = beside(y, this.tooltip.offsetHeight, this.canvas.clientHeight);
  }

  // Drawing

  /** The visible part of a buffer as [x, y, width, height], at least `least` pixels each way; or null. */
  #box(index, least) {
    const left = Math.max(this.#x(this.lower[index]), this.plot.left);
    const right = Math.min(this.#x(this.upper[index]), this.plot.right);
    const top = Math.max(this.#y(this.top[index]), this.plot.top);
    const bottom = Math.min(this.#y(this.bottom[index]), this.plot.bottom);
    if (right < left || bottom < top) return null;
    return [left, top, Math.max(right - left, least), Math.max(bottom - top, least)];
  }

  #redraw() {
    this.frame ??= requestAnimationFrame(() => {
      this.frame = null;
      this.canvas.width = this.canvas.clientWidth * devicePixelRatio;
      this.canvas.height = this.canvas.clientHeight * devicePixelRatio;
      const context = this.canvas.getContext("2d");
      context.scale(devicePixelRatio, devicePixelRatio);
      context.font = "12px system-ui, sans-serif";
      context.textBaseline = "middle";
      const ink = getComputedStyle(this.canvas).color;
      this.#drawAxes(context, ink);
      context.beginPath();
      context.rect(this.plot.left, this.plot.top, this.plot.width, this.plot.height);
      context.clip();
      this.#drawBuffers(context);
      this.#drawLevels(context, ink);
    });
  }

  #drawAxes(context, ink) {
    const { left, top, width, height, bottom } = this.plot;
    const { start, length, floor, span } = this.view;
    const ticks = (from, range, step) =>
      Array.from({ length: range / step + 2 }, (_, count) => (Math.ceil(from / step) + count) * step).filter(
        (value) => value <= from + range,
      );
    context.fillStyle = ink;
    context.fillRect(left - 1, top, 1, height + 1);
    context.fillRect(left, bottom, width, 1);
    context.textAlign = "right";
    const addressStep = 2 ** Math.max(Math.ceil(Math.log2((span * 45) / height)), 0);
    for (const address of ticks(floor, span, addressStep)) {
      const digits = Math.min(Math.ceil(Math.log10(address / addressStep + 1)) + 1, 6);
      context.fillRect(left - 5, this.#y(address), 4, 1);
      context.fillText(MemoryMap.formatBytes(address, digits), left - 8, this.#y(address), left - 8);
    }
    context.textAlign = "center";
    const leastStep = Math.max((length * (context.measureText(Math.ceil(start + length)).width + 50)) / width, 1);
    const steps = [1, 2, 5, 10].map((digit) => digit * 10 ** Math.floor(Math.log10(leastStep)));
    for (const time of ticks(start, length, steps.find((step) => step >= leastStep))) {
      context.fillRect(this.#x(time), bottom, 1, 5);
      context.fillText(time, this.#x(time), bottom + 14);
    }
    context.fillText(this.options.timeLabel, left + width / 2, bottom + 31);
  }

  #drawBuffers(context) {
    const large = [];
    for (const [colour, indices] of this.byColour) {
      context.fillStyle = colour;
      for (const index of indices) {
        const isMatch = this.matches?.has(index);
        const box = this.#box(index, isMatch ? 3 : 0.3);
        if (!box) continue;
        context.globalAlpha = isMatch === false ? 0.15 : 1;
        context.fillRect(...box);
        if (box[2] > 4 && box[3] > 4 && isMatch !== false) large.push([index, box]);
      }
    }
    Object.assign(context, { globalAlpha: 1, strokeStyle: "#0006", fillStyle: "#111", textAlign: "center" });
    for (const [index, [x, y, width, height]] of large) {
      const label = this.buffers.label[index];
      context.strokeRect(x, y, width, height);
      if (height > 13 && context.measureText(label).width < width - 4) {
        context.fillText(label, x + width / 2, y + height / 2);
      }
    }
  }

  #drawLevels(context, ink) {
    const { left, right, top, bottom } = this.plot;
    Object.assign(context, { strokeStyle: ink, fillStyle: ink, textAlign: "right" });
    // One stroke for each column of pixels, from the least to the most bytes alive in it.
    let next = 0;
    let bytes = 0;
    for (let x = left; x < right; x++) {
      for (; this.alive[next]?.[0] <= this.#timeAt(x); next++) bytes = this.alive[next][1];
      let [least, most] = [bytes, bytes];
      for (; this.alive[next]?.[0] <= this.#timeAt(x + 1); next++) {
        bytes = this.alive[next][1];
        [least, most] = [Math.min(least, bytes), Math.max(most, bytes)];
      }
      const [from, to] = [Math.max(this.#y(most), top - 2), Math.min(this.#y(least), bottom + 2)];
      if (from <= to) context.fillRect(x, from - 0.5, 1, to - from + 1);
    }
    context.setLineDash([5, 4]);
    let labelEnd = right - 4;
    for (const { label, bytes } of this.options.lines) {
      context.beginPath();
      context.moveTo(left, this.#y(bytes));
      context.lineTo(right, this.#y(bytes));
      context.stroke();
      context.fillText(label, labelEnd, this.#y(bytes) - 8);
      labelEnd -= context.measureText(label).width + 14;
    }
  }
}
