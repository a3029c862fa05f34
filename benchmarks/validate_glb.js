// Print the Khronos validator's report on a GLB file as JSON.
const file = new Uint8Array(require("fs").readFileSync(process.argv[2]));
require("gltf-validator").validateBytes(file).then((report) => console.log(JSON.stringify(report)));
