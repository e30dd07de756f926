"""The plugin for SGLang. Importing its modules imports SGLang."""
