"""Wrote the ONNX files here, with exporters too large to install for every test run.

python export.py keras     # Keras 3.16 on TensorFlow 2.22, and tf2onnx 1.17
python export.py paddle    # Paddle 3.3 and paddle2onnx 2.1
"""

import sys
import tempfile


def export_keras():
    import keras
    import tensorflow as tf
    import tf2onnx
    from keras import layers

    keras.utils.set_random_seed(0)
    body = [layers.Conv2D(8, 3, 2, "same"), layers.BatchNormalization(), layers.ReLU(6), layers.DepthwiseConv2D(3)]
    head = [layers.Conv2D(16, 1, activation="relu"), layers.GlobalAveragePooling2D(), layers.Dense(4, "softmax")]
    model = keras.Sequential([keras.Input((32, 32, 3)), *body, *head])
    model(tf.zeros((1, 32, 32, 3)))
    model.export("keras.onnx", format="onnx")
    scaled = tf.function(lambda image: model(tf.cast(image, tf.float32) / 127.5 - 1))
    signature = [tf.TensorSpec((1, 32, 32, 3), tf.uint8, "image")]
    tf2onnx.convert.from_function(scaled, signature, opset=11, output_path="keras-uint8.onnx")


def export_paddle():
    import paddle
    import paddle2onnx
    from paddle import nn

    paddle.seed(0)
    body = nn.Conv2D(3, 8, 3, 2, 1), nn.BatchNorm2D(8), nn.Hardswish(), nn.Conv2D(8, 16, 3), nn.ReLU()
    model = nn.Sequential(*body, nn.AdaptiveAvgPool2D(1), nn.Flatten(), nn.Linear(16, 4))
    model.eval()
    with tempfile.TemporaryDirectory() as folder:
        paddle.jit.save(model, f"{folder}/model", [paddle.static.InputSpec([None, 3, 32, 32], "float32", "x")])
        paddle2onnx.export(f"{folder}/model.json", f"{folder}/model.pdiparams", "paddle.onnx", opset_version=11)


if __name__ == "__main__":
    {"keras": export_keras, "paddle": export_paddle}[sys.argv[1]]()
