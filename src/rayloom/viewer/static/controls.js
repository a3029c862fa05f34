// A camera that circles a target, and the mouse, fingers and keys that move it.

const combine = (...terms) => [0, 1, 2].map((i) => terms.reduce((sum, [factor, vector]) => sum + factor * vector[i], 0));
const dot = (a, b) => a[0] * b[0] + a[1] * b[1] + a[2] * b[2];
const cross = (a, b) => [a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]];
const unit = (vector) => combine([1 / Math.hypot(...vector), vector]);
const clamp = (value, low, high) => Math.min(Math.max(value, low), high);

const STEEPEST = 1.55;

class Orbit {
  constructor(view) {
    const offset = combine([1, view.position], [-1, view.target]);
    const side = cross(view.up, offset);
    this.view = view;
    this.east = unit(Math.hypot(...side) > 1e-6 ? side : cross(view.up, [0.6, 0.48, 0.64])); // From straight above.
    this.south = cross(this.east, view.up);
    const pitch = clamp(Math.asin(clamp(dot(unit(offset), view.up), -1, 1)), -STEEPEST, STEEPEST);
    this.home = { target: view.target, distance: Math.hypot(...offset), yaw: 0, pitch };
    this.reset();
  }

  reset() {
    Object.assign(this, this.home);
  }

  // Movements are in shares of the window's shorter side.
  turn(x, y) {
    const swing = this.view.swing ?? Infinity;
    const pace = Math.min(3, 2 * swing);
    this.yaw = clamp(this.yaw - pace * x, -swing, swing);
    this.pitch = clamp(clamp(this.pitch + pace * y, this.home.pitch - swing, this.home.pitch + swing), -STEEPEST, STEEPEST);
  }

  pan(x, y) {
    const { right, down, focal } = this.camera(innerWidth, innerHeight);
    const pace = (this.distance * Math.min(innerWidth, innerHeight)) / focal;
    this.target = combine([1, this.target], [-pace * x, right], [-pace * y, down]);
  }

  zoom(factor) {
    const furthest = this.view.swing ? 1.3 : 6;
    this.distance = clamp(this.distance / factor, 0.03 * this.home.distance, furthest * this.home.distance);
  }

  camera(width, height) {
    const { up, slopes, swing } = this.view;
    const level = combine([Math.cos(this.yaw), this.south], [Math.sin(this.yaw), this.east]);
    const forward = combine([-Math.cos(this.pitch), level], [-Math.sin(this.pitch), up]);
    const right = cross(up, level);
    // The window shows all that a photo did; but a forward-facing scene ends at the photos' edges, so it shows no more.
    const focal = (swing ? Math.max : Math.min)(width / 2 / slopes[0], height / 2 / slopes[1]);
    const position = combine([1, this.target], [-this.distance, forward]);
    return { position, right, down: cross(forward, right), forward, focal };
  }
}

const KEY_STEP = 0.03;
const KEY_MOVES = { arrowleft: [1, 0], arrowright: [-1, 0], arrowup: [0, 1], arrowdown: [0, -1] };
const KEY_PANS = { a: "arrowleft", d: "arrowright", w: "arrowup", s: "arrowdown" };
const KEY_ZOOMS = { "+": 1.1, "=": 1.1, "-": 1 / 1.1, _: 1 / 1.1 };

function attachControls(canvas, orbit, moved) {
  const pointers = new Map();
  const grip = () => {
    const [a, b = a] = pointers.values();
    return { x: (a.x + b.x) / 2, y: (a.y + b.y) / 2, span: Math.hypot(a.x - b.x, a.y - b.y) };
  };
  // A handler returns false if the event was not for it.
  const on = (target, name, handle) => {
    const listener = (event) => {
      if (handle(event) === false) return;
      event.preventDefault();
      moved();
    };
    target.addEventListener(name, listener, { passive: false });
  };

  canvas.addEventListener("pointerdown", (event) => {
    canvas.setPointerCapture(event.pointerId);
    pointers.set(event.pointerId, event);
  });
  canvas.addEventListener("lostpointercapture", (event) => pointers.delete(event.pointerId));
  canvas.addEventListener("contextmenu", (event) => event.preventDefault());
  on(canvas, "pointermove", (event) => {
    if (!pointers.has(event.pointerId)) return false;
    const before = grip();
    pointers.set(event.pointerId, event);
    const after = grip();
    const side = Math.min(innerWidth, innerHeight);
    const panning = pointers.size > 1 || event.shiftKey || event.buttons & 6;
    orbit[panning ? "pan" : "turn"]((after.x - before.x) / side, (after.y - before.y) / side);
    if (before.span && after.span) orbit.zoom(after.span / before.span);
  });
  on(canvas, "wheel", (event) => {
    const pixels = event.deltaY * (event.deltaMode ? 30 : 1) * (event.ctrlKey ? 8 : 1); // A trackpad's pinch sets Ctrl.
    orbit.zoom(Math.exp(-clamp(pixels, -300, 300) / 800));
  });
  on(canvas, "dblclick", () => orbit.reset());
  on(window, "keydown", (event) => {
    const key = event.key.toLowerCase();
    const move = KEY_MOVES[KEY_PANS[key] ?? key];
    if (event.ctrlKey || event.metaKey || event.altKey) return false;
    if (move) orbit[KEY_PANS[key] || event.shiftKey ? "pan" : "turn"](KEY_STEP * move[0], KEY_STEP * move[1]);
    else if (KEY_ZOOMS[key]) orbit.zoom(KEY_ZOOMS[key]);
    else if (key === "r" || key === "home") orbit.reset();
    else return false;
  });
}
