// Loading, and drawing only when something has changed: coarsely in motion if the device is slow, and sharply at rest.

const MOVING_MILLISECONDS = 40; // The most that a frame should take in motion.
const REST_MILLISECONDS = 180;
const MOST_PIXELS = 3e6;
const COARSEST = 0.15;

const nextFrame = () => new Promise(requestAnimationFrame);

function say(message) {
  Object.assign(document.getElementById("status"), { textContent: message, hidden: false });
  document.getElementById("help").hidden = true;
}

// GL calls return at once, so only a fence tells how long a frame took. Waiting also keeps frames from queueing up.
async function finished(gl) {
  const fence = gl.fenceSync(gl.SYNC_GPU_COMMANDS_COMPLETE, 0);
  gl.flush();
  do await nextFrame();
  while (gl.getSyncParameter(fence, gl.SYNC_STATUS) === gl.UNSIGNALED);
  gl.deleteSync(fence);
}

// Returns redraw(), whose promise is kept once the picture is sharp.
function newPainter(gl, draw, orbit) {
  let scale = 0.25; // Of a moving frame's sides.
  let [changes, changedAt, painting] = [0, 0, null];

  async function paint(share) {
    const density = share * Math.min(devicePixelRatio, 2, Math.sqrt(MOST_PIXELS / innerWidth / innerHeight));
    const [width, height] = [innerWidth, innerHeight].map((side) => Math.max(1, Math.round(side * density) || 1));
    const began = performance.now();
    draw(orbit.camera(width, height), width, height);
    await finished(gl);
    const pace = MOVING_MILLISECONDS / (performance.now() - began);
    if (pace < 1) scale = Math.max(COARSEST, Math.min(scale, share * Math.sqrt(0.8 * pace)));
    else if (pace > 1.8) scale = Math.min(1, 1.2 * share);
  }

  async function catchUp() {
    for (let shown, share; shown !== changes || share < 1; ) {
      if (shown === changes && performance.now() - changedAt < REST_MILLISECONDS) {
        await nextFrame();
      } else {
        [share, shown] = [shown === changes ? 1 : scale, changes];
        await paint(share);
      }
    }
    painting = null;
  }

  return () => {
    [changes, changedAt] = [changes + 1, performance.now()];
    return (painting ??= catchUp());
  };
}

async function start() {
  const scene = JSON.parse(document.getElementById("scene").textContent);
  const [canvas, help] = [document.querySelector("canvas"), document.getElementById("help")];
  const gl = canvas.getContext("webgl2", { alpha: false, antialias: false, depth: false, preserveDrawingBuffer: true });
  if (!gl) throw new Error("This page needs WebGL2, which this browser lacks or has turned off.");
  canvas.addEventListener("webglcontextlost", () => say("The graphics device dropped this scene. Reload the page."));
  canvas.hidden = true;
  const draw = newRenderer(gl, scene);
  const bar = document.querySelector("progress");
  await loadTextures(gl, scene, (share) => (bar.value = share));
  const orbit = new Orbit(scene.view);
  const redraw = newPainter(gl, draw, orbit);
  attachControls(canvas, orbit, () => {
    help.classList.add("learnt");
    redraw();
  });
  addEventListener("resize", redraw);
  [canvas.hidden, help.hidden, document.getElementById("status").hidden] = [false, false, true];
  await redraw();

  // RGBA bytes of any view, bottom row first. With `counting`, red + 256 green is the number of texture reads.
  function pixels(camera, width, height, counting) {
    const bytes = new Uint8Array(4 * width * height);
    draw(camera, width, height, counting);
    gl.readPixels(0, 0, width, height, gl.RGBA, gl.UNSIGNED_BYTE, bytes);
    return bytes;
  }
  return { orbit, redraw, pixels };
}

// For scripts and tests: a promise of the viewer, or of null if the page shows a message instead.
window.rayloom = start().catch((error) => {
  say(error.message);
  return null;
});
