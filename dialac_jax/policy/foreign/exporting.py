"""The way in for a format that we do not read: the lines that export it to ONNX."""

from dialac_jax.errors import DialacError

PYTORCH = 'torch.onnx.export(model, (torch.zeros(1, *observation_shape),), "model.onnx")'
WITH_BATCH_NORM = (
    f"{PYTORCH}. If the agent plays without model.eval(), add dynamo=False, "
    "do_constant_folding=False and training=torch.onnx.TrainingMode.TRAINING"
)
TORCHSCRIPT = (
    "torch.onnx.export(torch.jit.load(path), (torch.zeros(1, *observation_shape),), "
    '"model.onnx", dynamo=False)'
)
TORCH_EXPORT = 'torch.onnx.export(torch.export.load(path), f="model.onnx")'
KERAS = (
    "model = keras.saving.load_model(path, compile=False); "
    'model(np.zeros((1, *observation_shape))); model.export("model.onnx", format="onnx")'
)
FLAX = (
    "jax2onnx.to_onnx(lambda x: network.apply(params, x), [(1, *observation_shape)], "
    'return_mode="file", output_path="model.onnx"). A JAX network also works as it is, as '
    "dx.Agent(network.apply, params)"
)
SAVED_MODEL = "python -m tf2onnx.convert --saved-model FOLDER --output model.onnx"
TFLITE = "python -m tf2onnx.convert --tflite FILE --output model.onnx"


def export_instead(reason: str, lines: str) -> DialacError:
    return DialacError(f"{reason}. Export it to ONNX, which records the whole network: {lines}")
