// From the base64 at the end of the page to grey pictures, one byte a pixel.

const pause = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

// Yields each picture's bytes as soon as it has arrived, so that decoding keeps pace with the download.
async function* storedPictures() {
  const elements = document.getElementsByClassName("picture");
  for (;;) {
    while (elements.length < 2 && document.readyState === "loading") await pause(30);
    if (!elements.length) throw new Error("This page is cut short. Download or copy it again.");
    const text = atob(elements[0].textContent);
    elements[0].remove();
    const bytes = new Uint8Array(text.length);
    for (let i = 0; i < text.length; i++) bytes[i] = text.charCodeAt(i);
    yield bytes;
  }
}

// Some browsers add noise to whatever is read back from a canvas, and one wrong gap would misplace every block.
async function decodePng(bytes) {
  const view = new DataView(bytes.buffer);
  const [width, height, parts] = [view.getUint32(16), view.getUint32(20), []];
  for (let at = 8; at < bytes.length; at += view.getUint32(at) + 12) {
    const kind = String.fromCharCode(...bytes.subarray(at + 4, at + 8));
    if (kind === "IDAT") parts.push(bytes.subarray(at + 8, at + 8 + view.getUint32(at)));
  }
  const inflating = new Blob(parts).stream().pipeThrough(new DecompressionStream("deflate"));
  const rows = new Uint8Array(await new Response(inflating).arrayBuffer());
  const pixels = new Uint8Array((height + 1) * width); // The first row of zeros lies above the picture.
  for (let row = 0; row < height; row++) unfilterRow(rows, row * (width + 1), pixels, (row + 1) * width, width);
  return pixels.subarray(width);
}

function unfilterRow(rows, from, pixels, to, width) {
  const filter = rows[from];
  for (let x = 0, left = 0, corner = 0; x < width; x++) {
    const above = pixels[to + x - width];
    let guess = 0;
    if (filter === 4) {
      const toLeft = Math.abs(above - corner);
      const toAbove = Math.abs(left - corner);
      const toCorner = Math.abs(left + above - 2 * corner);
      guess = toLeft <= toAbove && toLeft <= toCorner ? left : toAbove <= toCorner ? above : corner;
    } else if (filter) {
      guess = filter === 1 ? left : filter === 2 ? above : (left + above) >> 1;
    }
    pixels[to + x] = left = (rows[from + 1 + x] + guess) & 255;
    corner = above;
  }
}

async function decodeJpeg(bytes) {
  const bitmap = await createImageBitmap(new Blob([bytes], { type: "image/jpeg" }), { colorSpaceConversion: "none" });
  const { width, height } = bitmap;
  const context = new OffscreenCanvas(width, height).getContext("2d", { willReadFrequently: true });
  context.drawImage(bitmap, 0, 0);
  bitmap.close();
  return firstChannel(context.getImageData(0, 0, width, height).data, width, height, 4 * width, 4);
}

async function decodeH264(bytes) {
  const config = { codec: "avc1.640028", optimizeForLatency: true };
  if (!window.VideoDecoder || !(await VideoDecoder.isConfigSupported(config)).supported) {
    const hindrance = isSecureContext ? "this browser cannot decode" : "browsers decode only from a file or over HTTPS";
    throw new Error(`This scene is stored as H.264, which ${hindrance}. A PNG or JPEG bake has no such limit.`);
  }
  let frame;
  const decoder = new VideoDecoder({ output: (decoded) => (frame = decoded), error() {} }); // `flush` rejects too.
  decoder.configure(config);
  decoder.decode(new EncodedVideoChunk({ type: "key", timestamp: 0, data: bytes }));
  await decoder.flush();
  const planes = new Uint8Array(frame.allocationSize());
  const [{ offset, stride }] = await frame.copyTo(planes);
  const { width, height } = frame.visibleRect;
  const pixelBytes = /^(RGB|BGR)/.test(frame.format) ? 4 : 1; // The stream has full range, so its RGB is its luma.
  frame.close();
  decoder.close();
  return firstChannel(planes.subarray(offset), width, height, stride, pixelBytes);
}

function firstChannel(bytes, width, height, rowBytes, pixelBytes) {
  const pixels = new Uint8Array(width * height);
  for (let row = 0; row < height; row++) {
    for (let x = 0; x < width; x++) pixels[row * width + x] = bytes[row * rowBytes + x * pixelBytes];
  }
  return pixels;
}

const DECODERS = { png: decodePng, jpeg: decodeJpeg, h264: decodeH264 };
