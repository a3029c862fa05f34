// The GL program, and drawing one frame with it.
// A camera is its position, its axes right, down and forward, and its focal length in pixels.

const WHOLE_SCREEN = `#version 300 es
void main() { gl_Position = vec4(gl_VertexID == 1 ? 3 : -1, gl_VertexID == 2 ? 3 : -1, 0, 1); }`;

const glslFloat = (number) => number.toExponential(7);
const range = (count) => [...Array(count).keys()];

// A GLSL function of vec4s that applies (inputs, outputs) matrices in turn, with ReLUs between them.
// As constants, the weights are not bound by a device's limit on uniforms.
function glslNetwork(name, matrices, outputs) {
  const layers = matrices.map((matrix, layer) => {
    const last = layer === matrices.length - 1;
    const columns = range(last ? outputs : matrix[0].length / 4).map((to) => {
      const products = range(matrix.length / 4).map((from) => {
        const weights = matrix.slice(4 * from, 4 * from + 4).flatMap((row) => row.slice(4 * to, 4 * to + 4));
        return `mat4(${weights.map(glslFloat)}) * layer${layer}[${from}]`;
      });
      return last ? products.join(" + ") : `max(${products.join(" + ")}, 0.0)`;
    });
    return `${last ? "return" : `vec4 layer${layer + 1}[${columns.length}] =`} vec4[](${columns.join(",\n")});`;
  });
  return `vec4[${outputs}] ${name}(vec4 layer0[${matrices[0].length / 4}]) {\n${layers.join("\n")}\n}`;
}

function fragmentSource(scene) {
  const numbers = { ...scene.limits, NEAR: scene.near, STEP: scene.step, GAIN: scene.gain, RESOLUTION: scene.resolution };
  return [
    "#version 300 es",
    ...["float", "int", "sampler3D", "usampler3D"].map((kind) => `precision highp ${kind};`),
    ...Object.entries(numbers).map(([name, number]) => `const float ${name} = ${glslFloat(number)};`),
    `const int REGIONS = ${scene.regions.low.length / 3};`,
    `const vec3 BACKGROUND = vec3(${scene.background.map(glslFloat)});`,
    glslNetwork("unmixed", [scene.basis], 2),
    glslNetwork("specular", scene.shader, 1),
    document.getElementById("march").textContent,
  ].join("\n");
}

function linkedProgram(gl, scene) {
  const program = gl.createProgram();
  for (const [kind, source] of [[gl.VERTEX_SHADER, WHOLE_SCREEN], [gl.FRAGMENT_SHADER, fragmentSource(scene)]]) {
    const shader = gl.createShader(kind);
    gl.shaderSource(shader, source);
    gl.compileShader(shader);
    gl.attachShader(program, shader);
  }
  gl.linkProgram(program);
  if (!gl.getProgramParameter(program, gl.LINK_STATUS)) {
    const logs = gl.getAttachedShaders(program).map((shader) => gl.getShaderInfoLog(shader));
    throw new Error(`This device cannot run the viewer. ${gl.getProgramInfoLog(program)} ${logs.join("")}`);
  }
  return program;
}

// Returns draw(camera, width, height, counting), which also sizes the canvas.
function newRenderer(gl, scene) {
  const program = linkedProgram(gl, scene);
  const uniform = (name) => gl.getUniformLocation(program, name);
  gl.useProgram(program);
  ["entries", "front", "back"].forEach((name, unit) => gl.uniform1i(uniform(name), unit));
  gl.uniformMatrix4fv(uniform("gridFromField"), true, scene.regions.grid_from_field);
  gl.uniform3fv(uniform("low"), scene.regions.low);
  gl.uniform3fv(uniform("high"), scene.regions.high);
  gl.uniform1iv(uniform("beyond"), scene.regions.beyond);
  return ({ position, right, down, forward, focal }, width, height, counting = false) => {
    if (gl.canvas.width !== width || gl.canvas.height !== height) Object.assign(gl.canvas, { width, height });
    const corner = combine([focal, forward], [-width / 2, right], [height / 2, down]); // GL counts rows upwards.
    gl.viewport(0, 0, width, height);
    gl.uniform3fv(uniform("origin"), position);
    gl.uniformMatrix3fv(uniform("directionFromPixel"), false, [...right, ...combine([-1, down]), ...corner]);
    gl.uniform1i(uniform("counting"), counting);
    gl.drawArrays(gl.TRIANGLES, 0, 3);
  };
}
