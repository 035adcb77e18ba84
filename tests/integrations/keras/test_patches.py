from tests.integrations.adapters import missing_rows
from tests.integrations.keras.common import ON_TENSORFLOW, keras, tiny_model


def test_every_row_exists():
    from stepwatch.integrations.keras import TimeMonitor
    from stepwatch.integrations.keras._patches import PATCHES

    model = tiny_model()
    model.make_train_function()
    model.make_test_function()
    model.make_predict_function()
    others = {name: getattr(keras.callbacks, name)() for name in ("CallbackList", "ProgbarLogger")}
    patches = dict(PATCHES)
    if ON_TENSORFLOW:
        import tensorflow

        others["tf.data.Iterator"] = iter(tensorflow.data.Dataset.range(1))
        others["tf.Optional"] = others["tf.data.Iterator"].get_next_as_optional()
    else:
        del patches["tf.data.Iterator"], patches["tf.Optional"]
    assert missing_rows(patches, TimeMonitor(), model, **others) == []
