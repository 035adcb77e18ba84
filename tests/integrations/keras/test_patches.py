from tests.integrations.adapters import missing_rows
from tests.integrations.keras.common import keras, tiny_model


def test_every_row_exists():
    from stepwatch.integrations.keras import TimeMonitor
    from stepwatch.integrations.keras._patches import PATCHES

    model = tiny_model()
    model.make_train_function()
    model.make_test_function()
    model.make_predict_function()
    others = {name: getattr(keras.callbacks, name)() for name in ("CallbackList", "ProgbarLogger")}
    patches = dict(PATCHES)
    if keras.backend.backend() == "tensorflow":
        import tensorflow

        others["tf.data.Iterator"] = iter(tensorflow.data.Dataset.range(1))
    else:
        del patches["tf.data.Iterator"]
    assert missing_rows(patches, TimeMonitor(), model, **others) == []
