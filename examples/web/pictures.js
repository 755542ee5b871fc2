// Prepares a picture as minidnn's `classify` does, in the same integer arithmetic as Pillow.
// A canvas's own scaling would use another filter, and so change the answers.

// From a canvas's ImageData to one Uint8Array for each channel, by the export's `preprocessing`.
export function prepared({ data, width, height }, rule) {
  let planes = overGround(data, 255);
  if (rule.ground === "auto" && hasWhiteStrokes(data, planes)) planes = overGround(data, 0);
  if (rule.mode === "L") {
    const [red, green, blue] = planes;
    planes = [red.map((r, i) => (19595 * r + 38470 * green[i] + 7471 * blue[i] + 0x8000) >> 16)];
  }
  const across = (plane) => turned(plane, width, rule.width);
  const down = (plane) => turned(plane, height, rule.height);
  // Each pass rounds, so their order matters. This is Pillow 13's.
  if (height - rule.height <= Math.max(2 * (width - rule.width), 0))
    return planes.map((plane) => down(across(plane)));
  const transposed = (plane, length) => turned(plane, length, length);
  return planes.map((plane) => transposed(across(down(transposed(plane, width))), rule.height));
}

function overGround(rgba, ground) {
  return [0, 1, 2].map((channel) =>
    new Uint8Array(rgba.length / 4).map((_, i) => {
      const alpha = rgba[4 * i + 3];
      return (rgba[4 * i + channel] * alpha + ground * (255 - alpha) + 127) / 255;
    }),
  );
}

// Such strokes would vanish over white.
function hasWhiteStrokes(rgba, overWhite) {
  const alphas = overWhite[0].map((_, i) => rgba[4 * i + 3]);
  const most = alphas.reduce((a, b) => Math.max(a, b));
  const isWhite = (i) => Math.min(rgba[4 * i], rgba[4 * i + 1], rgba[4 * i + 2]) >= 0.94 * 255;
  return (
    alphas.some((alpha) => alpha < most) &&
    overWhite.every((plane) => plane.every((value) => value >= 0.74 * 255)) &&
    alphas.every((alpha, i) => alpha < most || isWhite(i))
  );
}

// Resizes each row and makes it a column, so that doing it twice resizes a plane.
function turned(plane, length, newLength) {
  const ONE = 1 << 22;
  const rows = plane.length / length;
  const result = new Uint8ClampedArray(newLength * rows);
  const scale = length / newLength;
  const reach = Math.max(scale, 1); // The triangle widens as the picture shrinks.
  for (let i = 0; i < newLength; i++) {
    const centre = (i + 0.5) * scale;
    const first = Math.max(Math.trunc(centre - reach + 0.5), 0);
    const stop = Math.min(Math.trunc(centre + reach + 0.5), length);
    const heights = Array.from({ length: stop - first }, (_, k) =>
      Math.max(1 - Math.abs(first + k + 0.5 - centre) / reach, 0),
    );
    const total = heights.reduce((a, b) => a + b);
    const weights = heights.map((height) => Math.round((ONE * height) / total));
    for (let row = 0; row < rows; row++) {
      const start = row * length + first;
      const sum = weights.reduce((sum, weight, k) => sum + weight * plane[start + k], ONE / 2);
      result[i * rows + row] = sum >> 22;
    }
  }
  return result;
}
