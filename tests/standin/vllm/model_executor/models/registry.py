from types import SimpleNamespace


class _ModelRegistry:
    def __init__(self):
        self.models = {}

    def register_model(self, name, model):
        module, _, class_name = model.partition(":") if isinstance(model, str) else (None, 0, None)
        self.models[name] = SimpleNamespace(
            module_name=module, class_name=class_name, model_cls=model
        )


ModelRegistry = _ModelRegistry()
